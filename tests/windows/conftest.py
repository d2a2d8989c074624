import contextlib
import os

import psutil
import pytest

from tests.support.windows import Scanner


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    """A user's folder with a space and an accent in its name, which holds lowmem's home and the temporary files."""
    profile = tmp_path_factory.mktemp("users") / "Zoë Martin"
    (profile / "Temp").mkdir(parents=True)
    settings = {
        "USERPROFILE": profile,
        "LOWMEM_HOME": profile / "lowmem",
        "TEMP": profile / "Temp",
        "HF_HUB_OFFLINE": 1,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**settings, "TMP": settings["TEMP"]}.items():
            patch.setenv(name, str(value))
        yield profile
    for process in psutil.process_iter():  # A detached run that a failed test has left going.
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and any(str(profile) in word for word in process.cmdline()):
                process.kill()


@pytest.fixture(scope="module")
def scanner(profile):
    """At work on all that is written below the profile."""
    with Scanner(profile) as scanner:
        assert scanner.bites()
        yield scanner
        assert scanner.bites()
