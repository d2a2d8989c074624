"""The ways in which a request can end badly."""


class InputError(ValueError):
    """Something that the user gave cannot be used. The message names the cause and the remedy."""


class NeedsConsent(InputError):
    """The request would replace or lose something. Made again with `argument` set to True, it is carried out."""

    def __init__(self, reason: str, remedy: str, argument: str) -> None:
        super().__init__(reason, remedy, argument)
        self.reason, self.remedy, self.argument = reason, remedy, argument

    def __str__(self) -> str:
        return f"{self.reason} {self.remedy}"


class JobError(RuntimeError):
    """The input was good, but the work on it failed."""
