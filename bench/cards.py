"""Count what the engines would cost on a card: memory, rows, bytes moved, host syncs, compilations and the roofline.

The real engines run at real models' sizes on the tests' stand-in for Gaudi's bridge, on tensors without values. It
needs the Gaudi environment: `./setup.sh worker,dev gaudi`. docs/reference/models/gaudi-counts.md has the method.
"""

import argparse
import importlib.util
import os
import sys
from pathlib import Path

from counting import report, targets
from counting.depths import counts_of, jobs_for
from counting.hardware import GAUDI_2
from counting.models import MODELS
from counting.processes import CountJob, run_jobs
from counting.records import DTYPES, ENGINES, UNSHARED, Setup

_ENVIRONMENT = Path(__file__).parents[1] / ".venv" / "gaudi"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--engine", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--data", type=Path, help="the workloads' public data, in place of seeded lengths")
    parser.add_argument("--operations", action="store_true", help="also list the operations that move the most bytes")
    return parser.parse_args()


def enter_gaudi_environment() -> None:
    """Start again with the Gaudi environment's Python, unless this one has optimum-habana."""
    if importlib.util.find_spec("optimum") and importlib.util.find_spec("optimum.habana"):
        return
    python = _ENVIRONMENT / "bin" / "python"
    if not python.exists() or Path(sys.prefix).resolve() == _ENVIRONMENT.resolve():
        sys.exit("This needs optimum-habana; run ./setup.sh worker,dev gaudi, and try again.")
    os.execv(python, [str(python), *sys.argv])


def main() -> None:
    options = parse_options()
    enter_gaudi_environment()
    setups = [
        Setup(GAUDI_2, MODELS[model], dtype, engine)
        for model in options.model
        for dtype in options.dtype
        for engine in options.engine
    ]
    jobs = [job for setup in setups for job in jobs_for(setup)]
    padding_job = None
    if padded := next((setup for setup in setups if setup.engine == "padded"), None):
        jobs.append(padding_job := CountJob("counting.padding:count_padding", padded, (options.data,)))
    print(report.heading(GAUDI_2), flush=True)
    outcomes = run_jobs(jobs)
    results = [counts for setup in setups if (counts := counts_of(setup, outcomes))]

    unshared = [each.steps[UNSHARED] for each in results]
    shared = [step for each in results for case, step in each.steps.items() if case.shared_tokens]
    print(report.memory_table(results))
    print(report.step_table(unshared))
    if shared:
        print(report.shared_step_table(shared))
    if padding := outcomes.get(padding_job):
        print(report.padding_table(padding, has_data=bool(options.data)))
    ours = [each for each in results if each.setup.engine != "reference"]
    missed = [(each.setup, target) for each in ours for target in targets.missed_by(each)]
    print(report.missed_table(missed + [(padded, target) for target in targets.missed_by_padding(padding or {})]))
    if options.operations:
        for step in unshared + shared:
            print(report.operations_table(step))
    sys.exit(int(None in outcomes.values()))


if __name__ == "__main__":
    main()
