"""All text generation: chat, a run's samples and answering a file. Start at generator.py."""
