"""Copied as sitecustomize.py, this shows the installer and pip another system, and makes a chosen write fail."""

import json
import os
import platform
import sys
import types

if __name__ == "sitecustomize" and "PRETEND_SYSTEM" in os.environ:
    system = json.loads(os.environ["PRETEND_SYSTEM"])
    answers = {name: lambda value=system[name]: value for name in ("system", "machine", "release", "version")}
    if sys.orig_argv[1:3] == ["-m", "pip"]:
        from pip._vendor.packaging import markers, tags

        markers.platform = types.SimpleNamespace(**vars(platform) | answers)
        tags.platform_tags = lambda: iter(system["tags"])
    elif sys.orig_argv[1].endswith(("app.py", "test.py")):
        vars(platform).update(answers, libc_ver=lambda: ("glibc", "2.28"))

if __name__ == "sitecustomize" and "FAIL_WRITING" in os.environ:
    ending, number = json.loads(os.environ["FAIL_WRITING"])

    def fail(event, arguments):
        if event == "open" and str(arguments[0]).replace("\\", "/").endswith(ending) and "w" in str(arguments[1]):
            if number is None:  # The process is killed.
                os._exit(9)
            raise OSError(number, os.strerror(number), str(arguments[0]))

    sys.addaudithook(fail)
