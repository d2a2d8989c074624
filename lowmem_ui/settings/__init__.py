"""Every setting with its default and its help, and presets of them."""
