"""The only part that imports torch. Its modules are started as processes, never imported from outside."""
