"""transformers' own model, with frozen weights that are fetched from VRAM, RAM or disk on use, and its adapter."""
