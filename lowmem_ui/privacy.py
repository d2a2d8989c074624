"""Removes from a text what should not be pasted in public: paths, user and machine names, and access tokens."""

import contextlib
import getpass
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

from lowmem_ui import folders

_SECRET_VARIABLE = re.compile(r"TOKEN|PASSWORD|SECRET|API_KEY")
_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_SIGN_IN = re.compile(r"(?<=://)[^/\s]*@")
# These match a path's folders, whose names may hold spaces and apostrophes. The file's name is kept, since it says what
# the file is.
_FOLDER = r"""(?:[^/\\\n"'<>|:]|\b'\b)*[^/\\\s"'<>|:][/\\]+"""
_FOLDERS = re.compile(rf"(?<![\w/\\:.~)])(?:(?:[A-Za-z]:|\\)?[/\\]+(?:{_FOLDER})+)")
_BELOW_OWN_FOLDER = re.compile(rf"(~|\(data\)|\(temp\))[/\\]+(?:{_FOLDER})+")
_TOP_OF_DRIVE = re.compile(r"""\b[A-Za-z]:[/\\]+(?![/\\])(?:[^"'\n:]|\b'\b)+(?=["'])|\b[A-Za-z]:\\+\S+""")


def redacted(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name.upper()) and len(value) >= 6:
            text = text.replace(value, "(secret)")
    text = _SIGN_IN.sub("", _TOKEN.sub("(secret)", text))
    for folder, label in sorted(_known_folders().items(), key=lambda item: -len(str(item[0]))):
        if folder.parent != folder:  # A path may be written with either slash, or with each one doubled.
            pattern = r"[/\\]+".join(map(re.escape, re.split(r"[/\\]+", str(folder))))
            text = re.sub(rf"(?i)(?<![\w)]){pattern}(?!\w)", label, text)
    text = _BELOW_OWN_FOLDER.sub(r"\1/(a folder)/", without_folders(text))
    for name in sorted(_own_names(), key=len, reverse=True):
        text = re.sub(rf"(?i)(?<![^\W_]){re.escape(name)}(?![^\W_])", "(name)", text)
    return text


def without_folders(text: str) -> str:
    return _TOP_OF_DRIVE.sub("(a folder)", _FOLDERS.sub("(a folder)/", text))


def _known_folders() -> dict[Path, str]:
    return {
        Path(tempfile.gettempdir()): "(temp)",
        Path(__file__).parents[1]: "(app)",
        folders.home(): "(data)",
        Path(sys.base_prefix): "(Python)",
        Path(sys.prefix): "(Python)",
        Path.home(): "~",
    }


def _own_names() -> set[str]:
    names = {Path.home().name, platform.node()}
    with contextlib.suppress(OSError, KeyError, ImportError):  # An account may have no name, as in a container.
        names.add(getpass.getuser())
    return {name for name in names if len(name) > 1}
