#!/bin/sh
# Makes .venv/ with the pinned dependencies, or brings it up to date. `examples/run.sh` and `tests/run.sh` call it.
# Usage: setup.sh EXTRAS, such as worker or worker,dev. PYTHON chooses the interpreter.
set -eu
cd "$(dirname "$0")"

extras=${1:-worker}
stamp=".venv/installed-$extras"
wanted=$({ pwd; cat pyproject.toml constraints.txt; } | cksum)
[ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && exit 0

if [ ! -x .venv/bin/pip ]; then
    for python in ${PYTHON:-python3 python3.13 python3.12 python3.11} ""; do
        [ -n "$python" ] || { echo "warmbatch needs Python 3.11 or newer; install it, or set PYTHON." >&2; exit 2; }
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    "$python" -m venv .venv
fi
echo "Installing warmbatch[$extras] into .venv/ ..." >&2
# torch goes first and alone, so that pip takes a CPU build wherever one is on offer.
.venv/bin/python -m pip install --quiet "$(grep '^torch==' constraints.txt)"
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$extras]"
echo "$wanted" >"$stamp"
