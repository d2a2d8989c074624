"""From examples to tokens and labels, and those on disk."""
