"""The Train tab. `form.py` holds what the user has chosen; the rest shows it and changes it."""
