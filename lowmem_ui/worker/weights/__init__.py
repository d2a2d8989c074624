"""Reading, quantising, placing and writing frozen weights."""
