"""Training speed and memory beside PEFT and TRL. Start at __main__.py."""
