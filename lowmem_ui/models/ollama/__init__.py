"""What Ollama keeps: its models, and their templates."""
