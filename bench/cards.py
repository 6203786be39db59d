"""Count what the engines would cost on a card: memory, rows, bytes moved, host syncs, compilations and the roofline.

The real engines run at real models' sizes on the tests' stand-ins for the cards, on tensors without values. Each card
needs an environment: `./setup.sh worker,dev gaudi triton`. The pages gaudi-counts.md and cuda.md in
docs/reference/models have the method.
"""

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path

from counting import report, targets
from counting.depths import counts_of, jobs_for
from counting.hardware import GAUDI_2
from counting.models import MODELS
from counting.processes import CountJob, run_jobs
from counting.records import DTYPES, ENGINES, UNSHARED, Setup
from warmbatch_worker.devices.choose import silence_torchao

_ROOT = Path(__file__).parents[1]
# For each card: its environment, and a package that only that one has.
_ENVIRONMENTS = {"gaudi-2": ("gaudi", "optimum.habana"), "h100": ("triton", "triton")}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", choices=_ENVIRONMENTS, help="both by default")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--engine", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--data", type=Path, help="the workloads' public data, in place of seeded lengths")
    parser.add_argument("--operations", action="store_true", help="also list the operations that move the most bytes")
    return parser.parse_args()


def has_package(name: str) -> bool:
    return bool(importlib.util.find_spec(name.partition(".")[0]) and importlib.util.find_spec(name))


def run_in_environment(card: str) -> int:
    """Run this program again for one card, with the Python of its environment."""
    name, package = _ENVIRONMENTS[card]
    environment = _ROOT / ".venv" / name
    if not environment.exists() or Path(sys.prefix).resolve() == environment.resolve():
        sys.exit(f"This needs {package}; run ./setup.sh worker,dev {name}, and try again.")
    return subprocess.run([environment / "bin" / "python", *sys.argv, "--card", card]).returncode


def count_h100(options: argparse.Namespace) -> int:
    """Count the planned engine for the models that take one card."""
    sys.path.append(str(_ROOT / "tests"))
    silence_torchao()
    from counting.cuda.report import print_counts, print_host_time

    models = [MODELS[model] for model in options.model if MODELS[model].ranks == 1]
    if not models or "planned" not in options.engine:
        print("For the H100, only the planned engine on one card is counted.")
        return 0
    for sizes in models:
        print_counts(sizes, options.dtype, options.operations)
    print_host_time()
    return 0


def count_gaudi(options: argparse.Namespace) -> int:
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
    return int(None in outcomes.values())


def main() -> int:
    options = parse_options()
    if options.card is None:
        return max([run_in_environment(card) for card in _ENVIRONMENTS])
    if not has_package(_ENVIRONMENTS[options.card][1]):
        return run_in_environment(options.card)
    return count_h100(options) if options.card == "h100" else count_gaudi(options)


if __name__ == "__main__":
    sys.exit(main())
