"""A run on disk, and the supervisor that keeps it going. No torch."""
