"""The models that Ollama keeps on this machine, and their templates."""
