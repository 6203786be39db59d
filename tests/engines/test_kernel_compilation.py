"""The kernels compile for other processors too, and are compiled only once on a machine."""

import copy
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import warmbatch_worker
from support.engines import generate, make_sequence
from support.models.decoders import CONTEXT, tiny_model
from warmbatch_worker.engines.planned.cpu.backend import CpuBackend
from warmbatch_worker.engines.planned.cpu.kernels import processor
from warmbatch_worker.engines.planned.cpu.kernels.signatures import Precision, signatures

ACTIVATE = """
import numpy as np
from warmbatch_worker.engines.planned.cpu.kernels import elementwise
elementwise.activate(np.zeros(256, np.float32), *elementwise.SILU)
print(elementwise.__file__, len(elementwise.activate.stats.cache_hits))
"""


@pytest.mark.slow
def test_a_second_installed_copy_compiles_nothing(tmp_path):
    def cache_hits(folder):
        shutil.copytree(Path(warmbatch_worker.__file__).parent, folder / "warmbatch_worker")
        variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(folder)}
        path, hits = subprocess.check_output([sys.executable, "-c", ACTIVATE], env=variables, text=True).rsplit(
            maxsplit=1
        )
        assert Path(path).is_relative_to(folder)
        return int(hits)

    assert cache_hits(tmp_path / "first") == 0
    assert cache_hits(tmp_path / "second") == 1


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86 instruction sets")
@pytest.mark.parametrize(("features", "threads"), [("+avx,+avx2,+fma", "default"), ("", "workqueue")])
def test_the_kernels_hold_on_lesser_processors_and_without_openmp(features, threads, request):
    if features and "+avx512f" not in processor.FEATURES:
        pytest.skip("this processor has no more than AVX2, so the other tests have run those kernels or cannot")
    chosen = "(bit_identical and (llama or gemma2)) or (cpu and (llama or gemma2 or distribution))"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-k", chosen, "tests/engines"]
    environment = os.environ | {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_THREADING_LAYER": threads,
    }
    done = subprocess.run(command, env=environment, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


@pytest.mark.parametrize("precision", [Precision(False, False), Precision(True, False), Precision(True, True)], ids=str)
def test_what_is_compiled_ahead_is_what_a_model_calls(precision):
    model = tiny_model("llama", torch.bfloat16).to(torch.bfloat16 if precision.is_bfloat16 else torch.float32)
    for is_int8 in {False, precision.is_int8}:
        generate(CpuBackend(copy.deepcopy(model), CONTEXT, int8=is_int8), [make_sequence([3, 4, 5], 2)])
    uncalled = [kernel.__name__ for kernel, types in signatures(precision) if types not in kernel.signatures]
    assert set(uncalled) <= ({"multiply", "multiply_int8"} if processor.HAS_AMX else set())


def test_a_processor_is_of_the_best_type_that_it_can_run():
    avx2, avx512, bfloat16 = (set(processor.X86_TYPES[at].features.split(",")) for at in (-1, 2, 0))
    assert processor.type_with(bfloat16 | {"+amx-tile"}) == processor.X86_TYPES[0]
    assert processor.type_with(avx512 | {"-avx512vnni"}) == processor.X86_TYPES[2]
    assert processor.type_with(avx2 | {"+avx512f"}) == processor.X86_TYPES[-1]
    assert processor.type_with(avx2 - {"+fma"}) is None


def test_the_size_of_the_cache_is_read_from_the_system(tmp_path):
    assert processor.second_level_bytes(tmp_path) == 2**20
    for number, (level, size) in enumerate([(1, "48K"), (2, "2048K"), (3, "107520K")]):
        (folder := tmp_path / f"index{number}").mkdir()
        (folder / "level").write_text(f"{level}\n")
        (folder / "size").write_text(f"{size}\n")
    assert processor.second_level_bytes(tmp_path) == 2**21
