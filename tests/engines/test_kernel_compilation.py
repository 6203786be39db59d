"""The kernels compile for other processors too, and are compiled only once on a machine."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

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


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86 instruction sets")
@pytest.mark.parametrize(("features", "threads"), [("+avx,+avx2,+fma", "default"), ("", "workqueue")])
def test_the_kernels_hold_on_lesser_processors_and_without_openmp(features, threads, request):
    if features and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this processor has no AVX2")
    chosen = "(bit_identical and (llama or gemma2)) or (cpu and (llama or gemma2 or distribution))"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-k", chosen, "tests/engines"]
    environment = os.environ | {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_THREADING_LAYER": threads,
    }
    done = subprocess.run(command, env=environment, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
