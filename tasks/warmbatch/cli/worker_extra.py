"""A machine that only submits jobs has no model libraries."""

import importlib.util

from warmbatch_worker.errors import Refused


def check_worker_extra() -> None:
    for package in ("torch", "transformers", "numba"):
        if not importlib.util.find_spec(package):
            raise Refused(f'Running a model needs {package}; install warmbatch with its extra: pip install ".[worker]"')
