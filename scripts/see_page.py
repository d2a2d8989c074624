"""Runs a command that opens the page, checks that the page answers, and ends it.

python -m scripts.see_page python app.py --no-browser
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.request


def main(command: list[str]) -> str | None:
    """Returns what went wrong, if anything."""
    command[0] = shutil.which(command[0]) or command[0]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=os.name != "nt"
    ) as app:
        assert app.stdout
        for line in app.stdout:
            sys.stdout.buffer.write(line)
            sys.stdout.flush()
            if address := re.match(rb"The page is at (\S+)", line):
                try:
                    return _fault_of(address[1].decode().rstrip("/"))
                finally:
                    _end(app.pid)
                    app.kill()  # Should that have failed, the check must still come to an end.
    return f"The command ended with status {app.returncode} before it opened the page."


def _fault_of(address: str) -> str | None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{address}/", timeout=120), direct.open(f"{address}/config", timeout=120) as config:
            title = json.load(config).get("title")
    except (OSError, ValueError) as error:
        return f"The page at {address} does not answer: {error}"
    if title != "lowmem_ui":
        return f"Something else answers at {address}."
    print("The page answers.")
    return None


def _end(pid: int) -> None:
    """End the command and its children, of which the server is one."""
    if sys.platform == "win32":
        taskkill = rf"{os.environ['SYSTEMROOT']}\System32\taskkill.exe"
        subprocess.run([taskkill, "/pid", str(pid), "/t", "/f"], capture_output=True)
    else:
        os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
