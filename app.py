"""Opens the page. On a machine without the libraries it first installs them into .venv, beside this file."""

import sys

from scripts import environment

if __name__ == "__main__":
    sys.exit(environment.run(["-m", "lowmem_ui", "ui", *sys.argv[1:]]))
