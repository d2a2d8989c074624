"""Installing, testing and measuring. None of this is part of the package.

A Python that is too old to read the other files passes through this one first, so even Python 2 must parse it.
"""

import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(
        "This Python is too old: lowmem_ui needs 3.11 or newer. Use the start file for your system in the scripts "
        "folder, which fetches one, or install one from python.org/downloads and run this again with it."
    )
