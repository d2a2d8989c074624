"""A seeded random walk over what users and machines do to runs."""
