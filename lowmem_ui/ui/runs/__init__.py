"""The Runs tab and its panels."""
