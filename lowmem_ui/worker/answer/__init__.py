"""The worker of a run that answers a file of prompts."""
