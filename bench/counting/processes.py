"""Runs each count in a process of its own, in which the stand-in is the card.

The bridge reads its mode when torch is imported, and optimum-habana, Neural Compressor and DeepSpeed all change their
process for good. So each engine gets a process that imports the libraries once, and that forks for every count.
"""

import gc
import importlib
import io
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from counting.records import Setup

_STANDIN = Path(__file__).parents[2] / "tests" / "gaudi" / "standin"
_JOBS_FOR_AN_IMPORT = 8  # Fewer jobs are not worth a further process.


class CountJob(NamedTuple):
    function: str  # As "module:name", since importing it loads torch. It takes the setup, a folder and the arguments.
    setup: Setup
    arguments: tuple[Any, ...] = ()


def run_jobs(jobs: list[CountJob]) -> dict[CountJob, Any]:
    """Return each job's result, or None for one that failed."""
    groups = []
    for is_padded in (True, False):
        if alike := [job for job in jobs if (job.setup.engine == "padded") == is_padded]:
            count = max(1, min(os.cpu_count() or 1, len(alike) // _JOBS_FOR_AN_IMPORT))
            groups += [alike[first::count] for first in range(count)]
    with ProcessPoolExecutor(len(groups), multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return {job: result for results in pool.map(_run_group, groups) for job, result in results.items()}


def _run_group(jobs: list[CountJob]) -> dict[CountJob, Any]:
    from warmbatch_worker.config.settings import WorkerSettings
    from warmbatch_worker.devices.gaudi.environment import set_environment

    is_padded = jobs[0].setup.engine == "padded"
    sys.path.insert(0, str(_STANDIN))
    for name in [name for name in os.environ if name.startswith(("PT_HPU", "STANDIN_"))]:
        del os.environ[name]
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # For `pip list`.
    os.environ |= {"STANDIN_CARD": "GAUDI2", "STANDIN_CARDS": "8", "STANDIN_BACKING": "meta", "OMP_NUM_THREADS": "1"}
    os.environ["PYTHONPATH"] = str(_STANDIN)
    os.environ["STANDIN_MEMORY"] = str(jobs[0].setup.card.memory)
    os.environ["PT_HPU_RECIPE_CACHE_CONFIG"] = ""  # Otherwise one count would find the recipes of another.
    set_environment(WorkerSettings(engine="padded" if is_padded else "planned"))
    warnings.simplefilter("ignore")  # The libraries warn of their own future, and of kernels that are not used.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)
    importlib.import_module("torch")
    importlib.import_module("habana_frameworks.torch")
    for job in jobs:
        _function(job)
    if is_padded:
        with redirect_stdout(io.StringIO()):  # It prints which kernels it has found.
            importlib.import_module("optimum.habana.transformers.modeling_utils")
    gc.freeze()  # A collection in a fork would otherwise walk, and so copy, all that has been imported.
    results = {}
    for job in jobs:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        ):
            results[job] = pool.submit(_run, job, Path(folder)).result()
    return results


def _run(job: CountJob, folder: Path) -> Any:
    tempfile.tempdir = str(folder)  # A forked process runs no exit handlers, so a worker's scratch would stay.
    try:
        result = _function(job)(job.setup, folder, *job.arguments)
    except Exception:
        print(f"{_name(job.setup)}: {job.function} failed.\n{traceback.format_exc()}", file=sys.stderr)
        return None
    print(f"{_name(job.setup)}: {job.function} took {time.process_time():.0f} s of CPU.", file=sys.stderr)
    return result


def _name(setup: Setup) -> str:
    return f"{setup.sizes.name}, {setup.dtype}, {setup.engine}"


def _function(job: CountJob) -> Callable[..., Any]:
    module, _, name = job.function.partition(":")
    return getattr(importlib.import_module(module), name)
