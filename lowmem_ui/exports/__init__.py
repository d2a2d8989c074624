"""The parts of an export that need no torch: its folder, the verdict of its check, and its destination."""
