"""Decisions: what fits where, on which device, and when a run moves or saves."""
