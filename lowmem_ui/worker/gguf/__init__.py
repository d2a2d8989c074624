"""A GGUF's tensors and settings to and from transformers' own. `models/gguf/` has the parts that need no torch."""
