"""Runs all the tests, as several pytest processes at once. `tests/run.sh` calls it after the set-up.

There are two queues. The suites in one mostly wait for leases and servers, and run one at a time. The suites in the
other compute, and run two at a time at a lower priority, so that they use the idle cores without delaying the first.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
MAIN, GAUDI, LOWEST, TRITON = ".venv", ".venv/gaudi", ".venv/lowest", ".venv/triton"


@dataclass(frozen=True, kw_only=True)
class Suite:
    """Holds the tests below its paths. Without markers, it leaves out those that another such suite names more exactly.

    A suite with markers runs some tests again, in another environment.
    """

    name: str
    paths: tuple[str, ...]
    environment: str = MAIN
    markers: str = ""
    threads: int = 1  # Threads that wait for each other on a shared core are slow, so most suites get one.


WAITING = [
    Suite(name="api", paths=("tests/api",)),
    Suite(name="fleet", paths=("tests/fleet",)),
    Suite(name="cluster", paths=("tests/deploy",)),
]
# The first compiles the kernels for the others, while the second needs none. The rest go from long to short.
COMPUTING = [
    Suite(name="kernels", paths=("tests/engines/test_invariance.py", "tests/engines/test_kernels.py"), threads=2),
    Suite(name="gaudi", paths=("tests/gaudi",), environment=GAUDI),
    Suite(name="cuda", paths=("tests/cuda",), environment=TRITON),
    Suite(name="installation", paths=("tests/deploy/test_install.py", "tests/deploy/test_images.py")),
    Suite(name="loading", paths=("tests/loading",)),
    Suite(name="engines", paths=("tests/engines",)),
    Suite(name="everything else", paths=("tests",)),
    Suite(name="docs", paths=("tests/docs",)),
    Suite(name="cli", paths=("tests/cli",)),
    Suite(
        name="engines and text on transformers 4.55",
        paths=(
            "tests/engines",
            "tests/text",
            "tests/cli/test_models.py",
            "tests/checkpoints/test_composite.py",
            "tests/checkpoints/test_quantized.py",
        ),
        environment=GAUDI,
        markers="not slow and not main_environment_only",
    ),
    Suite(
        name="slow padded engine tests on transformers 4.55",
        paths=("tests/engines/test_padded.py",),
        environment=GAUDI,
        markers="slow",
    ),
    Suite(
        name="encoders on Gaudi, without optimum-habana's patches",
        paths=("tests/gaudi/test_start_up.py::test_the_newer_encoders_and_a_cross_encoder_pass_the_self_check",),
        environment=GAUDI,
        markers="self_checked",
    ),
    Suite(
        name="quick tests without torch on the lowest versions",
        paths=(
            "tests/api/test_access.py",
            "tests/api/test_option_names.py",
            "tests/fleet/test_broker.py",
            "tests/fleet/test_state_cache.py",
            "tests/formats/table/test_reading.py",
            "tests/formats/table/test_templates.py",
            "tests/formats/test_reader.py",
            "tests/jobs/test_formats.py",
            "tests/recipes/test_steps.py",
            "tests/schedules/test_schedules.py",
            "tests/storage/test_hub.py",
            "tests/text/test_schemas.py",
            "tests/validation",
        ),
        environment=LOWEST,
        markers="not slow and not main_environment_only",
    ),
    Suite(
        name="a batch through the API and a fleet on the lowest versions",
        paths=("tests/api/test_openai.py::test_a_batch_from_upload_to_download_across_a_restart",),
        environment=LOWEST,
        markers="slow",
    ),
]


@dataclass(frozen=True, kw_only=True)
class SuiteResult:
    suite: Suite
    passed: bool
    output: str
    seconds: float
    cpu_seconds: float

    @property
    def summary(self) -> str:
        verdict = "passed" if self.passed else "FAILED"
        return f"{verdict} in {self.seconds:4.0f} s, with {self.cpu_seconds:4.0f} s of CPU: {self.suite.name}"


def pytest_command(suite: Suite) -> list[str]:
    command = [f"{suite.environment}/bin/python", "-m", "pytest", "-q", "-p", "no:cacheprovider", "--durations=10"]
    for other in WAITING + COMPUTING:
        if other is not suite and not other.markers and not suite.markers:
            command += [f"--ignore={path}" for path in other.paths if path.startswith(_folders(suite))]
    return [*command, "-m", suite.markers, *suite.paths]


def _folders(suite: Suite) -> tuple[str, ...]:
    return tuple(f"{path}/" for path in suite.paths)


def run_suite(suite: Suite, niceness: int) -> SuiteResult:
    variables = {"OMP_NUM_THREADS": str(suite.threads), "NUMBA_NUM_THREADS": str(suite.threads)}
    if suite.threads > 1:
        variables["OMP_WAIT_POLICY"] = "passive"  # Spinning would keep the awaited thread from its core.
    command = ["nice", "-n", str(niceness), *pytest_command(suite)]
    started = time.monotonic()
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        output = process.stdout.read().decode(errors="replace")
        _, status, usage = os.wait4(process.pid, 0)
    return SuiteResult(
        suite=suite,
        passed=status == 0,
        output=output,
        seconds=time.monotonic() - started,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
    )


def main() -> int:
    started = time.monotonic()
    waiting, computing = ThreadPoolExecutor(1), ThreadPoolExecutor(2)
    futures = [waiting.submit(run_suite, suite, niceness=0) for suite in WAITING]
    futures += [computing.submit(run_suite, suite, niceness=5) for suite in COMPUTING]
    try:
        for future in as_completed(futures):
            result = future.result()
            print(f"\n== {result.suite.name}\n{result.output}", flush=True)
    finally:
        for future in futures:  # After Ctrl-C, which has ended the running suites, start no more.
            future.cancel()
    results = [future.result() for future in futures]
    print(*(result.summary for result in results), f"In all: {time.monotonic() - started:.0f} s", sep="\n")
    return 0 if all(result.passed for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
