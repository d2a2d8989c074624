"""From rows in the usual shapes to examples."""
