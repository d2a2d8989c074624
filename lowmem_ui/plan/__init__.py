"""Decides which device a run uses, what goes in VRAM, in RAM or on disk, and when to change that or to save."""
