"""The errors that a request can end with. The message is for people; programs use the `code` and the `setting`."""

import contextlib
from collections.abc import Iterator
from typing import Literal

Code = Literal[
    "refused", "bad_setting", "unclear_columns", "needs_speaker", "needs_token", "needs_consent", "unreachable",
    "does_not_fit", "newer_format", "failed", "died",
]  # fmt: skip


class _Coded:
    code: Code

    def __init__(self, text: str, *, code: Code | None = None, setting: str | None = None) -> None:
        """`setting` is the name of the setting or argument that the user should look at, if there is one."""
        super().__init__(text)  # type: ignore[call-arg]  # The next class is an exception.
        self.code, self.setting = code or self.code, setting


class InputError(_Coded, ValueError):
    """Something that the user gave cannot be used. The message names the cause and the remedy."""

    code: Code = "refused"


class NeedsConsent(InputError):
    """The request would replace or lose something. Repeat it with the argument that `setting` names set to True."""

    setting: str

    def __init__(self, reason: str, remedy: str, setting: str) -> None:
        super().__init__(f"{reason} {remedy}", code="needs_consent", setting=setting)
        self.reason, self.remedy = reason, remedy

    def __reduce__(self) -> tuple[type, tuple[str, str, str]]:
        return NeedsConsent, (self.reason, self.remedy, self.setting)


class JobError(_Coded, RuntimeError):
    """The input was good, but the work on it failed."""

    code: Code = "failed"


@contextlib.contextmanager
def concerning(setting: str) -> Iterator[None]:
    """Attribute any InputError raised in the block to `setting`, unless it already names a setting."""
    try:
        yield
    except InputError as error:
        error.setting = error.setting or setting
        raise
