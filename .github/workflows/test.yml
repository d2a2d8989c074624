name: Test

on:
  push:
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The README's two commands, on a machine that has only Python. Nothing is cached, since the install is under test.
  readme:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: windows-latest, python: "3.13" }
          - { os: macos-latest, python: "3.12" }
          - { os: ubuntu-latest, python: "3.11" }
          - { os: ubuntu-latest, python: "3.14" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - name: python app.py
        timeout-minutes: 30
        run: python -m scripts.see_page python app.py --no-browser
      - run: python scripts/test.py

  # The launchers, with every Python hidden from them, and again once the folder has moved.
  launcher:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: windows-latest, file: start-windows.bat }
          - { os: macos-latest, file: start-macos.command }
          - { os: ubuntu-latest, file: start-linux.sh }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
        with:
          path: first
          persist-credentials: false
      - uses: actions/setup-python@v7 # This one only watches the page.
        with:
          python-version: "3.13"
      - name: Start, move the folder, and start again
        env:
          LAUNCHER: scripts/${{ matrix.file }}
        run: |
          watcher=$(command -v python)
          if [ "$RUNNER_OS" = Windows ]; then
            hiding=/c/Windows/System32
            LAUNCHER="scripts\\${LAUNCHER#*/}"
          else
            mkdir hidden
            for name in python python3 python3.11 python3.12 python3.13 python3.14; do ln -s /usr/bin/false "hidden/$name"; done
            hiding="$PWD/hidden:$PATH"
          fi
          (cd first && PATH=$hiding "$watcher" -m scripts.see_page "$LAUNCHER" --no-browser)
          grep '[.]uv' first/.venv/pyvenv.cfg
          sleep 5 # Windows takes a moment to let go of an ended program's files.
          mv first "moved here"
          (cd "moved here" && PATH=$hiding PIP_NO_INDEX=1 "$watcher" -m scripts.see_page "$LAUNCHER" --no-browser)
