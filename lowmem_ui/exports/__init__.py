"""An export as seen from outside its jobs: its folder, its check, and where it goes next. No torch."""
