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
status=0
.venv/bin/python -m pytest -q --ignore tests/fleet || status=$?

# The fleet's tests mostly wait, so the second environment's run beside them. Each side gets one thread, because
# threads that wait for each other on a shared core are many times slower.
export OMP_NUM_THREADS=1
second() {
    .venv/gaudi/bin/python -m pytest -q -p no:cacheprovider "$@"
}
{
    second -m "not slow" tests/engine tests/text tests/cli/test_models.py &&
        second -m slow tests/engine/test_padded.py &&
        second tests/gaudi
} >.venv/gaudi/tests.log 2>&1 &
.venv/bin/python -m pytest -q tests/fleet || status=$?
wait $! || status=$?
cat .venv/gaudi/tests.log
exit $status
