"""The Triton back end. With a card these tests run on it, and count as `device` tests. Otherwise Triton interprets."""

import importlib.util
import os
from pathlib import Path

import pytest
import torch

if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["*.py"]  # `tests/run.sh` runs them in an environment of their own.
elif not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            # In the interpreter, NumPy warns of the values that a kernel computes and then does not use.
            quiet = pytest.mark.filterwarnings("ignore::RuntimeWarning")
            item.add_marker(pytest.mark.device if torch.cuda.is_available() else quiet)
