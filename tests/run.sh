#!/bin/sh
# Sets everything up and runs all the tests. With arguments, it runs only the main environment's and passes them to
# pytest: `-m "not slow"` is the quick subset.
set -eu
cd "$(dirname "$0")/.."
if [ $# -gt 0 ]; then
    ./setup.sh worker,dev servers
    exec .venv/bin/python -m pytest "$@"
fi

./setup.sh worker,dev servers gaudi
.venv/bin/python -m pytest -q
.venv/gaudi/bin/python -m pytest -q -m "not slow" tests/engine tests/text tests/cli/test_models.py
.venv/gaudi/bin/python -m pytest -q -m slow tests/engine/test_padded.py
.venv/gaudi/bin/python -m pytest -q tests/gaudi
