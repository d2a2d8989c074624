"""Finding, downloading and describing a base model, from its config and its files' headers."""
