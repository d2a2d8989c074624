"""Turning a base and an adapter into a model for other programs."""
