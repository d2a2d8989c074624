"""What will be trained and where it will fit: settings, facts, readings and decisions. No torch."""
