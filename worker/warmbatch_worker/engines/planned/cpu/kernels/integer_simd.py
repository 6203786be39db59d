"""The vector operations of 8-bit products. While a vector adds up integers, it holds their bits in place of floats."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from warmbatch_worker.engines.planned.cpu.kernels.llvm import I8, I16, I32, call, in_parts, read, shuffle, spread
from warmbatch_worker.engines.planned.cpu.kernels.processor import FEATURES


class IntegerProduct(NamedTuple):
    """An instruction that multiplies a few neighbouring depths for each lane, and sums them exactly in 32 bits."""

    input_type: Any  # As many inputs as fill 32 bits are multiplied at once.
    lanes: int
    emit: Callable[[Any, Any, Any, Any], Any]  # It takes the builder, the sums, the inputs' words, and int8 weights.

    @property
    def depths(self) -> int:
        return int(4 // np.dtype(self.input_type).itemsize)

    @property
    def zero(self) -> int:
        """The number that stands for an input of 0."""
        return 128 if self.input_type == np.uint8 else 0


def _dot_of_four(instruction: str, builder: Any, sums: Any, words: Any, weights: Any) -> Any:
    return call(builder, instruction, sums.type, sums, builder.bitcast(words, weights.type), weights)


def _vnni(bits: int, builder: Any, sums: Any, words: Any, weights: Any) -> Any:
    # Newer versions of LLVM upgrade this signature, in which four bytes are one int32.
    return _dot_of_four(f"llvm.x86.avx512.vpdpbusd.{bits}", builder, sums, words, builder.bitcast(weights, sums.type))


def _dot_of_two(instruction: str, builder: Any, sums: Any, words: Any, weights: Any) -> Any:
    """Widen to 16 bits first. The instruction that multiplies bytes would saturate."""
    wide = builder.sext(weights, ir.VectorType(I16, weights.type.count))
    return builder.add(sums, call(builder, instruction, sums.type, builder.bitcast(words, wide.type), wide))


def _portable_dot_of_two(builder: Any, sums: Any, words: Any, weights: Any) -> Any:
    """Use only operations that any processor has."""
    count = weights.type.count
    wide = ir.VectorType(I32, count)
    inputs = builder.sext(builder.bitcast(words, ir.VectorType(I16, count)), wide)
    products = builder.mul(inputs, builder.sext(weights, wide))
    for depth in range(2):
        sums = builder.add(sums, shuffle(builder, products, products, range(depth, count, 2)))
    return sums


_PORTABLE = IntegerProduct(np.int16, 4, _portable_dot_of_two)
_BEST_FIRST = {
    "+avx512vnni": IntegerProduct(np.uint8, 16, partial(_vnni, 512)),
    "+avx512bw": IntegerProduct(np.int16, 16, partial(_dot_of_two, "llvm.x86.avx512.pmaddw.d.512")),
    "+avxvnni": IntegerProduct(np.uint8, 8, partial(_vnni, 256)),
    "+avx2": IntegerProduct(np.int16, 8, partial(_dot_of_two, "llvm.x86.avx2.pmadd.wd")),
    "+dotprod": IntegerProduct(np.int8, 4, partial(_dot_of_four, "llvm.aarch64.neon.sdot.v4i32.v16i8")),
}
PRODUCT = next((each for feature, each in _BEST_FIRST.items() if feature in FEATURES), _PORTABLE)


def add_products(builder: Any, total: Any, inputs: Any, panel: Any, word: Any) -> Any:
    """Return `total` plus the products of one word of the inputs with the panel's weights at those depths."""
    lanes = total.type.count
    words = spread(builder, read(builder, inputs, word, I32), PRODUCT.lanes)
    row = builder.mul(word, word.type(lanes * PRODUCT.depths))

    def add(sums: Any, lane: int) -> Any:
        place = builder.add(row, row.type(lane * PRODUCT.depths))
        weights = read(builder, panel, place, ir.VectorType(I8, PRODUCT.lanes * PRODUCT.depths))
        return PRODUCT.emit(builder, sums, words, weights)

    sums = builder.bitcast(total, ir.VectorType(I32, lanes))
    return builder.bitcast(in_parts(builder, sums, PRODUCT.lanes, add), total.type)
