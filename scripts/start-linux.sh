#!/bin/sh
# Opens the page. Double-click this file and choose "Run", or run it in a terminal. macOS's launcher runs it too.
# Where no Python fits, it fetches one into .uv, in lowmem_ui's folder, and changes nothing outside.
cd "$(dirname "$0")/.." || exit 1
kernel=$(uname -s)

# A file manager gives no terminal, and the first start has much to say.
if [ "$kernel" = Linux ] && [ ! -t 1 ] && [ -n "$DISPLAY$WAYLAND_DISPLAY" ] && [ -z "$LOWMEM_IN_TERMINAL" ]; then
    for terminal in "gnome-terminal --" "konsole -e" "x-terminal-emulator -e" "xterm -e"; do
        # shellcheck disable=SC2086 # The terminal's name and its flag are two words.
        command -v "${terminal% *}" >/dev/null && LOWMEM_IN_TERMINAL=1 exec $terminal "$PWD/scripts/start-linux.sh" "$@"
    done
fi

has() { command -v "$1" >/dev/null; }

stop() {
    printf '%s\n' "$@" "Press Enter to close."
    read -r _
    exit 1
}

cannot_fetch() {
    stop "$1" "Or install Python 3.13 yourself, from your system's packages or https://www.python.org/downloads/"
}

find_python() {
    for name in "$PWD"/.uv/python/cpython-3.*.*/bin/python3 python3.13 python3.12 python3.11 python3.14 python3 python; do
        python=$(command -v "$name") || continue
        # Apple's own is too old, or else a stub that offers to install the developer tools.
        case "$kernel $python" in "Darwin /usr/bin/"*) continue ;; esac
        "$python" scripts/supported.py >/dev/null 2>&1 </dev/null && return
    done
    return 1
}

# Sets `system` to uv's name for it. scripts/supported.py has the same limits, but needs a Python to state them.
name_system() {
    case "$kernel $(uname -m) $(uname -v)" in
    Darwin*ARM64*) # The kernel's name tells Apple silicon even to a terminal that runs under Rosetta.
        release=$(uname -r)
        [ "${release%%.*}" -ge 21 ] || stop "lowmem_ui needs macOS 12 or newer. Update macOS."
        system=macos-aarch64-none
        ;;
    "Linux x86_64 "* | "Linux aarch64 "*)
        glibc=$(getconf GNU_LIBC_VERSION 2>/dev/null)
        [ "$(echo "$glibc" | cut -s -d . -f 2)" -ge 28 ] 2>/dev/null ||
            stop "torch needs a Linux with glibc 2.28 or newer, such as Ubuntu 20.04, Debian 10 or RHEL 8."
        system=linux-$(uname -m)-gnu
        ;;
    *) stop "torch has no build for this computer. It needs 64-bit Windows or Linux, or a Mac with Apple silicon." ;;
    esac
}

download() {
    if has curl; then curl --fail --location --retry 2 --progress-bar --output "$2" "$1"; else wget -O "$2" "$1"; fi
}

sha256() {
    if has sha256sum; then sha256sum "$1"; else shasum -a 256 "$1"; fi | cut -d " " -f 1
}

unpack() {
    if has unzip; then
        unzip -q "$1" -d "$2"
    elif has bsdtar; then
        bsdtar -xf "$1" -C "$2"
    else
        python3 -m zipfile -e "$1" "$2" # A Python that does not fit can still do this.
    fi
}

fetch_python() {
    has curl || has wget || cannot_fetch "Fetching Python needs curl or wget. Install either, and start again."
    name_system
    while read -r name first second; do
        case $name in
        python) version=$first ;;
        "$system") checksum=$first wheel=$second ;;
        esac
    done <scripts/fetched-python.txt

    echo "No Python here fits, so Python $version is fetched into $PWD/.uv. This happens once."
    rm -rf .uv/tool
    mkdir -p .uv/tool/all || stop "This folder cannot be written. Move it to a place of your own, and start again."
    download "${LOWMEM_PYPI_FILES:-https://files.pythonhosted.org}/$wheel" .uv/tool/uv.zip ||
        cannot_fetch "uv, which fetches Python, could not be downloaded, for the reason above. Start again to retry."
    [ "$(sha256 .uv/tool/uv.zip)" = "$checksum" ] ||
        cannot_fetch "The download of uv is not the file expected, so it was not run. Start again to retry."
    { unpack .uv/tool/uv.zip .uv/tool/all && mv .uv/tool/all/*.data/scripts/uv .uv/tool && chmod +x .uv/tool/uv; } ||
        cannot_fetch "uv could not be unpacked, for the reason above. That needs unzip, and 200 MB of free disk."
    rm -r .uv/tool/uv.zip .uv/tool/all

    # On macOS uv calls this tool, which is another stub. Only programs that embed Python need what it does.
    printf '#!/bin/sh\n' >.uv/tool/install_name_tool
    chmod +x .uv/tool/install_name_tool
    PATH="$PWD/.uv/tool:$PATH" .uv/tool/uv python install "cpython-$version-$system" --install-dir "$PWD/.uv/python" \
        --reinstall --no-bin --no-config --no-cache --system-certs ||
        cannot_fetch "Python could not be fetched, for the reason above. Start again to retry."
}

if ! find_python; then
    fetch_python
    find_python || cannot_fetch "The Python that was fetched does not run on this computer."
fi
"$python" app.py "$@" || stop
