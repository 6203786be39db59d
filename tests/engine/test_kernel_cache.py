"""Compiled kernels are kept once for the machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import warmbatch_worker

ACTIVATE = """
import numpy as np
from warmbatch_worker.engines.planned.cpu import elementwise
elementwise.activate(np.zeros(256, np.float32), *elementwise.SILU)
print(elementwise.__file__, len(elementwise.activate.stats.cache_hits))
"""


@pytest.mark.slow
def test_a_second_installed_copy_compiles_nothing(tmp_path):
    def cache_hits(copy):
        shutil.copytree(Path(warmbatch_worker.__file__).parent, copy / "warmbatch_worker")
        variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(copy)}
        path, hits = subprocess.check_output([sys.executable, "-c", ACTIVATE], env=variables, text=True).rsplit(
            maxsplit=1
        )
        assert Path(path).is_relative_to(copy)
        return int(hits)

    assert cache_hits(tmp_path / "first") == 0
    assert cache_hits(tmp_path / "second") == 1
