#!/bin/sh
# Opens the page. Double-click this file and choose "Run", or run it in a terminal.
cd "$(dirname "$0")/.." || exit 1
# A file manager gives no terminal, and the first start has much to say.
if [ ! -t 1 ] && [ -n "$DISPLAY$WAYLAND_DISPLAY" ] && [ -z "$LOWMEM_IN_TERMINAL" ]; then
    for terminal in "gnome-terminal --" "konsole -e" "x-terminal-emulator -e" "xterm -e"; do
        command -v "${terminal% *}" >/dev/null && LOWMEM_IN_TERMINAL=1 exec $terminal "$PWD/scripts/start-linux.sh" "$@"
    done
fi
for python in python3.13 python3.12 python3.11 python3.14 python3; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        "$python" app.py "$@" && exit
        found=yes
        break
    fi
done
if [ -z "$found" ]; then
    echo "lowmem_ui needs Python 3.11 or newer. On macOS, install it from https://www.python.org/downloads/"
    echo "On Ubuntu or Debian: sudo apt install python3 python3-venv. On Fedora: sudo dnf install python3."
fi
echo "Press Enter to close."
read -r _
exit 1
