"""Turns examples into tokens and labels, and stores those on disk."""
