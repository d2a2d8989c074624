"""The two ways in which a request can end badly."""


class InputError(ValueError):
    """Something that the user gave cannot be used. The message names the cause and the remedy."""


class JobError(RuntimeError):
    """The input was good, but the work on it failed."""
