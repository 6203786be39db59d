#!/bin/sh
# Sets everything up and runs all the tests. With arguments, it runs only the main environment's and passes them to
# pytest: `quick` stands for a subset of under three minutes.
set -eu
cd "$(dirname "$0")/.."
if [ "$*" = quick ]; then
    set -- -q -m "not slow" tests/api tests/cli/test_run.py tests/engine/test_cache.py tests/engine/test_scheduler.py \
        tests/fleet tests/formats tests/jobs tests/recipes/test_schedules.py tests/recipes/test_steps.py \
        tests/tables/test_reading.py tests/tables/test_templates.py tests/text/test_processor.py tests/docs/test_pages.py
fi
if [ $# -gt 0 ]; then
    ./setup.sh worker,dev servers
    exec .venv/bin/python -m pytest "$@"
fi

./setup.sh worker,dev servers browser cluster gaudi gptq
unset PYTHONDONTWRITEBYTECODE # The tests start hundreds of processes.
exec .venv/bin/python tests/run_suites.py
