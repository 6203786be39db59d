#!/bin/sh
# Sets everything up and runs the tests. Arguments go to pytest: `-m "not slow"` is the quick subset.
set -eu
cd "$(dirname "$0")/.."
./setup.sh worker,dev servers
exec .venv/bin/python -m pytest "$@"
