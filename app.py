"""Opens the page. On a machine without the libraries it first installs them into .venv, beside this file."""

import sys

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 (this file is what an older Python meets first)
        sys.exit("lowmem_ui needs Python 3.11 or newer. Install one from python.org/downloads and run this with it.")

    from scripts import environment

    sys.exit(environment.run(["-m", "lowmem_ui", "ui", *sys.argv[1:]]))
