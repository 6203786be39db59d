#!/bin/sh
# Sets everything up and runs all the tests. With arguments, it runs only the main environment's and passes them to
# pytest: `quick` stands for a subset of under three minutes.
set -eu
cd "$(dirname "$0")/.."
if [ "$*" = quick ]; then
    set -- -q -m "not slow" tests/api tests/cli/test_run.py tests/engine/test_cache.py tests/engine/test_scheduler.py \
        tests/fleet tests/formats tests/jobs tests/recipes/test_schedules.py tests/recipes/test_steps.py \
        tests/tables/test_reading.py tests/tables/test_templates.py tests/text/test_codec.py
fi
if [ $# -gt 0 ]; then
    ./setup.sh worker,dev servers
    exec .venv/bin/python -m pytest "$@"
fi

./setup.sh worker,dev servers browser cluster gaudi gptq
unset PYTHONDONTWRITEBYTECODE # The tests start hundreds of processes.
status=0
.venv/bin/python -m pytest -q -m "not slow" tests/engine/test_invariance.py tests/engine/test_kernels.py || status=$?

# Those ran on all cores. The rest run two suites at a time, longest first. Each gets one thread, because threads that
# wait for each other on a shared core are many times slower.
export OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1
xargs -P 2 -L 1 sh -c '
    environment=$0
    log=$("$environment/bin/python" -m pytest -q -p no:cacheprovider "$@" 2>&1) || failed=1
    printf "\n== %s %s\n%s\n" "$environment" "$*" "$log"
    exit "${failed:-0}"
' <<'SUITES' || status=$?
.venv tests/fleet
.venv/gaudi tests/gaudi
.venv tests --ignore tests/api --ignore tests/cli --ignore tests/deploy --ignore tests/engine --ignore tests/fleet --ignore tests/loading
.venv tests/loading
.venv tests/deploy
.venv tests/engine
.venv tests/cli
.venv/gaudi -m "not slow" tests/engine tests/text tests/cli/test_models.py --ignore tests/engine/test_conformance.py --ignore tests/engine/test_cache_memory.py
.venv tests/api
.venv/gaudi -m slow tests/engine/test_padded.py
SUITES
exit $status
