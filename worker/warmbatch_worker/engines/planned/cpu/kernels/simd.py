"""A vector of `LANES` float32 values for Numba kernels, in LLVM's portable operations.

LLVM spreads a vector over as many registers as the processor needs. Vectors take `+ - * /`, also with a number on one
side. NumPy has no bfloat16, so `uint16` arrays hold its bits: loads widen them and stores round to nearest even.
Likewise `uint8` arrays hold FP8 (E4M3), whose stores saturate at 448. A `uint32` holds two bfloat16, one of each half
of a vector, which widen in half the instructions; they are only loaded.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from warmbatch_worker.engines.planned.cpu.kernels.integer_simd import PRODUCT, add_products
from warmbatch_worker.engines.planned.cpu.kernels.llvm import (
    F32,
    I8,
    I16,
    I32,
    call,
    in_parts,
    read,
    shuffle,
    spread,
    write,
)
from warmbatch_worker.engines.planned.cpu.kernels.processor import FEATURES

# Six accumulators of this width fill three quarters of the registers on AVX-512, AVX2 and NEON alike.
LANES = 64 if "+avx512f" in FEATURES else 16

HADAMARD_SIZE = 64

_FLOATS = ir.VectorType(F32, LANES)
_INTS = ir.VectorType(I32, LANES)

# What annotations call the values that exist only in compiled code.
Vector = Any
Pointer = Any


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType("Vector")
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _FLOATS))


def _operation(returns: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable in kernels. Floats arrive as float32 and integers as int64."""

    def plain(numba_type: Any) -> Any:
        if isinstance(numba_type, types.Float):
            return types.float32
        return types.int64 if isinstance(numba_type, types.Integer) else numba_type

    def register(emit: Callable[..., Any]) -> Any:
        def typer(context: Any, *arguments: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                given = zip(cgutils.unpack_tuple(builder, values[0]), arguments, strict=True)
                result = emit(builder, *(context.cast(builder, value, kind, plain(kind)) for value, kind in given))
                return context.get_dummy_value() if returns is types.void else result

            return (returns or arguments[0])(types.StarArgTuple(arguments)), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return register


def _spread(builder: Any, value: Any) -> Any:
    return spread(builder, value, LANES)


def _load(builder: Any, pointer: Any, offset: Any) -> Any:
    if pointer.type.pointee == F32:
        return read(builder, pointer, offset, _FLOATS)
    if pointer.type.pointee == I8:
        return _from_fp8(builder, read(builder, pointer, offset, ir.VectorType(I8, LANES)))
    if pointer.type.pointee == I32:
        words = read(builder, pointer, offset, half := ir.VectorType(I32, LANES // 2))
        low = builder.shl(words, half(16))
        high = builder.and_(words, half(-(2**16)))
        return builder.bitcast(shuffle(builder, low, high, range(LANES)), _FLOATS)
    halves = read(builder, pointer, offset, ir.VectorType(I16, LANES))
    return builder.bitcast(builder.shl(builder.zext(halves, _INTS), _INTS(16)), _FLOATS)


def _from_fp8(builder: Any, codes: Any) -> Any:
    """Widen FP8 codes without float32's subnormal numbers, which are very slow."""
    bits = builder.shl(builder.sext(codes, _INTS), _INTS(20))
    normal = builder.bitcast(builder.add(builder.and_(bits, _INTS(0x7F << 20)), _INTS(120 << 23)), _FLOATS)
    subnormal = _fma(builder, normal, F32(2.0), F32(-(2.0**-6)))
    size = builder.select(builder.fcmp_ordered("<", subnormal, normal), subnormal, normal)
    return builder.bitcast(builder.or_(builder.bitcast(size, _INTS), builder.and_(bits, _INTS(-(2**31)))), _FLOATS)


def _to_fp8(builder: Any, number: Any) -> Any:
    sign = builder.and_(builder.lshr(builder.bitcast(number, I32), I32(24)), I32(0x80))
    size = call(builder, "llvm.fabs.f32", F32, number)
    size = builder.select(builder.fcmp_ordered("<", size, F32(448.0)), size, F32(448.0))
    normal = builder.sub(_rounded_off(builder, builder.bitcast(size, I32), 20), I32(120 << 3))
    subnormal = builder.bitcast(builder.fadd(size, F32(2.0**14)), I32)  # The sum's last bit is worth 2^-9.
    code = builder.select(builder.fcmp_ordered("<", size, F32(2.0**-6)), subnormal, normal)
    return builder.trunc(builder.or_(code, sign), I8)


def _rounded_off(builder: Any, bits: Any, count: int) -> Any:
    """Drop the last `count` bits, rounding to the nearest and a tie to the even one."""
    words = bits.type
    tie_to_even = builder.and_(builder.lshr(bits, words(count)), words(1))
    return builder.lshr(builder.add(builder.add(bits, words(2 ** (count - 1) - 1)), tie_to_even), words(count))


def _fma(builder: Any, *values: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *(_spread(builder, value) for value in values))


def _larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := vector.type.count // 2) > 0:
        vector = combine(*(shuffle(builder, vector, vector, range(start, start + half)) for start in (0, half)))
    return builder.extract_element(vector, I32(0))


def _define_operator(symbol: Any, instruction: str) -> None:
    @type_callable(symbol)
    def typer(context: Any) -> Any:
        return lambda left, right: _VECTOR if _VECTOR in (left, right) else None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = [
            value if kind == _VECTOR else _spread(builder, context.cast(builder, value, kind, types.float32))
            for value, kind in zip(values, signature.args, strict=True)
        ]
        return getattr(builder, instruction)(*operands)

    for operand_types in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(symbol, *operand_types)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def start_of(context: Any, array: Any) -> Any:
    """Return a pointer to an array's first element."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), generate


@_operation(None)
def advance(builder: Any, pointer: Any, elements: Any) -> Any:
    return builder.gep(pointer, [elements])


def _element_bytes(pointer: Any) -> int:
    return 4 if pointer.type.pointee == F32 else int(pointer.type.pointee.width // 8)


def _vector_elements(pointer: Any) -> int:
    return LANES // 2 if pointer.type.pointee == I32 else LANES


@_operation(types.int64)
def element_bytes(builder: Any, pointer: Any) -> Any:
    """Return the size of an element. It is a constant to the compiler, unlike an array's `itemsize`."""
    return ir.IntType(64)(_element_bytes(pointer))


@_operation(types.int64)
def depth_bytes(builder: Any, inputs: Any, panel: Any) -> Any:
    """Return how many of the panel's bytes meet one element of the inputs."""
    if inputs.type.pointee == I32:
        return ir.IntType(64)(LANES * PRODUCT.depths)
    return ir.IntType(64)(_vector_elements(panel) * _element_bytes(panel))


@_operation(types.int64)
def take_ticket(builder: Any, counter: Any) -> Any:
    """Add one to an int64 that threads share, and return what it was."""
    return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")


@_operation(types.void)
def prefetch(builder: Any, pointer: Any, byte_offset: Any) -> None:
    """Ask for a cache line. Any address is safe."""
    address = builder.gep(builder.bitcast(pointer, ir.IntType(8).as_pointer()), [byte_offset])
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))


@_operation(types.void)
def keep_rolled(builder: Any, _counter: Any) -> None:
    """Stop LLVM from unrolling a loop of unknown length and from mixing steps, which overflows the registers."""
    nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
    builder.call(nothing, [], attrs=("convergent", "nounwind"))


splat = _operation(_VECTOR)(_spread)
load = _operation(_VECTOR)(_load)
fma = _operation(_VECTOR)(_fma)


@_operation(types.void)
def store(builder: Any, pointer: Any, offset: Any, value: Any) -> None:
    """Write a vector, or one number. FP8 can be written only as a number."""
    if pointer.type.pointee == I8:
        value = _to_fp8(builder, value)
    if pointer.type.pointee == I16:
        words, halves = (I32, I16) if value.type == F32 else (_INTS, ir.VectorType(I16, LANES))
        value = builder.trunc(_rounded_off(builder, builder.bitcast(value, words), 16), halves)
    write(builder, pointer, offset, value)


@_operation(_VECTOR)
def multiply_add(builder: Any, total: Any, inputs: Any, panel: Any, depth: Any) -> Any:
    """Return `total + inputs[depth] * panel[depth]`. With bfloat16 inputs one instruction adds `depth + 1` too.

    An int32 input holds several integers, and then `depth` counts such words.
    """
    if inputs.type.pointee == I32:
        return add_products(builder, total, inputs, panel, depth)
    row = builder.mul(depth, depth.type(_vector_elements(panel)))
    if inputs.type.pointee == F32:
        return _fma(builder, read(builder, inputs, depth, F32), _load(builder, panel, row), total)
    pair = spread(builder, read(builder, inputs, depth, I32), 16)

    def add_pair(part: Any, lane: int) -> Any:
        weights = read(builder, panel, builder.add(row, row.type(2 * lane)), pair.type)
        # llvmlite has no bfloat type; LLVM upgrades this older signature, with pairs as int32.
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", part.type, part, weights, pair)

    return in_parts(builder, total, 16, add_pair)


@_operation(types.void)
def store_integers(builder: Any, pointer: Any, offset: Any, vector: Any, zero: Any) -> None:
    """Round to the nearest integers, add `zero`, and write as many of the low bits as the pointer's elements have."""
    bits = builder.bitcast(builder.fadd(vector, _FLOATS(1.5 * 2**23)), _INTS)  # The sum's last bit is worth 1.
    moved = builder.add(bits, _spread(builder, builder.trunc(zero, I32)))
    write(builder, pointer, offset, builder.trunc(moved, ir.VectorType(pointer.type.pointee, LANES)))


@_operation(_VECTOR)
def integer_difference(builder: Any, first: Any, second: Any) -> Any:
    """Subtract two vectors that hold the bits of integers, and return the differences as floats."""
    return builder.sitofp(builder.sub(builder.bitcast(first, _INTS), builder.bitcast(second, _INTS)), _FLOATS)


@_operation(types.void)
def hadamard(builder: Any, pointer: Any, offset: Any) -> None:
    """Multiply `HADAMARD_SIZE` float32 values in place by Sylvester's matrix, scaled to keep their length."""
    values = read(builder, pointer, offset, ir.VectorType(F32, HADAMARD_SIZE))
    lanes = range(HADAMARD_SIZE)
    for bit in range(HADAMARD_SIZE.bit_length() - 1):
        partners = shuffle(builder, values, values, [lane ^ (1 << bit) for lane in lanes])
        signs = values.type([-1.0 if lane >> bit & 1 else 1.0 for lane in lanes])
        values = builder.fadd(builder.fmul(values, signs), partners)
    write(builder, pointer, offset, builder.fmul(values, values.type(HADAMARD_SIZE**-0.5)))


@_operation(_VECTOR)
def maximum(builder: Any, first: Any, second: Any) -> Any:
    return _larger(builder, _spread(builder, first), _spread(builder, second))


@_operation(_VECTOR)
def where_less(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    less = builder.fcmp_ordered("<", _spread(builder, left), _spread(builder, right))
    return builder.select(less, _spread(builder, then), _spread(builder, otherwise))


@_operation(_VECTOR)
def lane_numbers(builder: Any, first: Any) -> Any:
    """Return a vector of `first`, `first + 1` and so on."""
    return builder.fadd(_FLOATS(list(map(float, range(LANES)))), _spread(builder, builder.sitofp(first, F32)))


@_operation(_VECTOR)
def low_bits_as_exponent(builder: Any, vector: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(vector, _INTS), _INTS(23)), _FLOATS)


@_operation(types.float32)
def sum_of(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, builder.fadd)


@_operation(types.float32)
def max_of(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, lambda first, second: _larger(builder, first, second))
