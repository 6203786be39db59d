#!/bin/sh
# Sets everything up and runs all the tests. With arguments, it runs only the main environment's and passes them to
# pytest: `quick` stands for a subset of under three minutes.
set -eu
cd "$(dirname "$0")/.."
if [ "$*" = quick ]; then
    set -- -q -m "not slow" tests/api tests/cli/test_run.py tests/docs/test_pages.py tests/engines/test_cache.py \
        tests/engines/test_scheduler.py tests/fleet tests/formats tests/jobs tests/recipes/test_steps.py \
        tests/schedules/test_schedules.py tests/teams tests/text/test_processor.py tests/validation \
        --ignore tests/formats/table/test_folders.py --ignore tests/formats/table/test_jobs.py \
        --ignore tests/formats/table/test_types.py
fi
if [ $# -gt 0 ]; then
    ./setup.sh worker,dev servers
    exec .venv/bin/python -m pytest "$@"
fi

./setup.sh worker,dev servers browser cluster gaudi gptq triton lowest
unset PYTHONDONTWRITEBYTECODE # The tests start hundreds of processes.
exec .venv/bin/python tests/run_suites.py
