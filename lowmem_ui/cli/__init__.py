"""The `lowmem` command. Exit 0: done. Exit 2: the input was refused. Exit 1: the work failed."""

import io
import os
import sys

from lowmem_ui.errors import InputError, JobError


def main() -> None:
    # In a bare C locale no path or argument could hold an é, so restart in UTF-8 mode.
    if sys.getfilesystemencoding() == "ascii":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    from lowmem_ui.cli.commands import app  # Imported only now, since the libraries' own paths may not be ASCII.

    # Windows gives a pipe a legacy code page, which would print a folder's name with ? for the letters that it lacks.
    encoding = "utf-8" if sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ else None
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A console's code page must not turn an answer into a crash.
            stream.reconfigure(encoding=encoding, errors="replace")
    try:
        app(prog_name="lowmem")
    except (InputError, JobError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
