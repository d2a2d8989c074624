"""Converts tensors and settings between transformers and GGUF. `models/gguf/` has the parts that need no torch."""
