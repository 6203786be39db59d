"""The kernels compile for sm_80, sm_86, sm_89 and sm_90. That needs no card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    variables["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("triton"))
    script = Path(__file__).with_name("compiling.py")
    done = subprocess.run([sys.executable, script], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_every_kernel_compiles_and_fits_without_atomics(compiled):
    kernels = [kernel for case in compiled.values() for kernel in case]
    names = {"_activate", "_attend", "_copy", "_draw", "_normalize", "_quantize", "_rotate", "_write"}
    names |= {"_multiply_blocks", "_quantize_groups"}
    assert {kernel["name"] for kernel in kernels} == names
    assert [kernel for kernel in kernels if kernel["has_atomics"] or not kernel["fits"]] == []


@pytest.mark.parametrize(
    ("case", "product"),
    [
        ("Llama on an H100", "wgmma.mma_async"),
        ("Llama in FP8 on an H100", "wgmma.mma_async"),
        ("Llama on an A100", "mma"),
    ],
)
def test_both_kinds_of_tile_use_the_cards_best_product_and_load_ahead(compiled, case, product):
    tiles = [kernel for kernel in compiled[case] if kernel["name"] == "_attend"]
    assert [(kernel["products"], kernel["loads_ahead"]) for kernel in tiles] == [([product], True)] * 2


@pytest.mark.parametrize(
    ("case", "product"), [("FP8 blocks on an H100", "wgmma.mma_async"), ("an FP8 cache and blocks on an L40", "mma")]
)
def test_blocks_are_multiplied_by_the_matrix_units_and_loaded_ahead(compiled, case, product):
    kernels = [kernel for kernel in compiled[case] if kernel["name"] == "_multiply_blocks"]
    assert {(*kernel["products"], kernel["loads_ahead"]) for kernel in kernels} == {(product, True)}
