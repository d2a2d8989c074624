"""transformers' own model, given frozen weights that stay in their homes, and its adapter."""
