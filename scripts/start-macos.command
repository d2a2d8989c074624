#!/bin/sh
# Opens the page. The first time, right-click this file and choose Open.
exec "$(dirname "$0")/start-linux.sh" "$@"
