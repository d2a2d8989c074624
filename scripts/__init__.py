"""Installing, testing and measuring. None of this is part of the package."""
