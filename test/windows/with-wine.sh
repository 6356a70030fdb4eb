#!/bin/sh
# Runs a command beside a Wine of the project's own, which ends with it.
# Usage: with-wine.sh COMMAND...
set -eu
export WINEPREFIX="$(cd "$(dirname "$0")/../.." && pwd)/build-windows-wine"
# Python's own ucrtbase is whole, as NumPy needs it to be. Wine's extras would wait for a click.
export WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;mscoree,mshtml,winedbg.exe,winemenubuilder.exe=' LC_ALL=C.UTF-8
export KMP_AFFINITY=disabled # PyTorch's OpenMP asks for NUMA nodes, which Wine does not tell
mkdir -p "$WINEPREFIX"

# Wine's services would otherwise start with a test's first program, and hold its pipes open.
wineserver --persistent || true # an interrupted run may have left one
trap 'wineserver --kill' EXIT
wine wineboot </dev/null >/dev/null 2>&1
"$@"
