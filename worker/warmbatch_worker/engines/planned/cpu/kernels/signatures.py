"""The kernels that a Llama-like model calls, with the types of their arguments."""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba import boolean, float64, int64

from warmbatch_worker.engines.planned.cpu.kernels import attention, elementwise, int8, kv_cache, matmul, sampling
from warmbatch_worker.engines.planned.cpu.kernels.integer_simd import PRODUCT
from warmbatch_worker.engines.planned.cpu.kernels.processor import HAS_BFLOAT16_PRODUCTS


class Precision(NamedTuple):
    is_bfloat16: bool
    is_int8: bool


def signatures(precision: Precision) -> list[tuple[Any, tuple[Any, ...]]]:
    """Return each kernel with the types of its arguments. Attention is the first."""

    def array(dtype: Any, dimensions: int) -> Any:
        return numba.types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C")

    storage = np.uint16 if precision.is_bfloat16 else np.float32
    operand = storage if HAS_BFLOAT16_PRODUCTS else np.float32
    vector, matrix, cube = (array(np.float32, dimensions) for dimensions in (1, 2, 3))
    numbers, table = array(np.int64, 1), array(np.int64, 2)
    inputs, cache = array(operand, 2), array(storage, 3)
    scoring = numba.typeof(attention.Scoring(scale=1.0, softcap=0.0, window=0, is_chunked=False))
    scratch = array(operand, 3), cube, array(operand, 3), cube, cube, array(np.int64, 3)
    tokens = numbers, numbers, numbers, table
    panels = array(np.uint16 if operand == np.uint16 else np.uint32, 3)
    kernels = [
        (attention.attend, (matrix, cache, cache, *tokens, scoring, vector, int64, *scratch, inputs)),
        (kv_cache.write_cache, (matrix, int64, numbers, table, cache, cache, int64)),
        (elementwise.rms_norm, (matrix, vector, int64, float64, inputs)),
        (elementwise.rms_norm, (matrix, vector, int64, float64, matrix)),
        (elementwise.rotate, (matrix, int64, matrix, float64, numbers, matrix, matrix)),
        (elementwise.gate, (matrix, float64, float64, inputs)),
        (matmul.multiply, (inputs, panels, matrix, boolean, int64, int64)),
        (sampling.sample_tokens, (matrix, array(np.float64, 2), table, numbers)),
    ]
    if precision.is_int8:
        rounded, words = array(PRODUCT.input_type, 2), array(np.int32, 2)
        kernels += [
            (int8.round_rows, (inputs, int64, int64, matrix, rounded, vector)),
            (int8.round_rows, (matrix, int64, int64, matrix, rounded, vector)),
            (int8.multiply_int8, (words, vector, array(np.int8, 3), matrix, cube, matrix, boolean, int64)),
        ]
    return kernels
