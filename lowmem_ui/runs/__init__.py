"""A run's folder on disk, and the supervisor that keeps the run going. Nothing here imports torch."""
