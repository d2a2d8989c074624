"""Opens the page. On a machine without the libraries it first installs them into .venv, beside this file."""

import sys

if __name__ == "__main__":
    from scripts import environment

    sys.exit(environment.run(["-m", "lowmem_ui", "ui"] + sys.argv[1:]))  # noqa: RUF005 (Python 2 must parse this.)
