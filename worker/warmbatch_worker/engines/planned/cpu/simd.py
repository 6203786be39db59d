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
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
HAS_BFLOAT16_PRODUCTS = "+avx512bf16" in _FEATURES
# Six accumulators of this width fill three quarters of the registers on AVX-512, AVX2 and NEON alike.
LANES = 64 if "+avx512f" in _FEATURES else 16

_I8 = ir.IntType(8)
_I16 = ir.IntType(16)
_I32 = ir.IntType(32)
_F32 = ir.FloatType()
_FLOATS = ir.VectorType(_F32, LANES)
_INTS = ir.VectorType(_I32, LANES)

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


def _call(builder: Any, name: str, returns: Any, *values: Any) -> Any:
    signature = ir.FunctionType(returns, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(list(lanes)))


def _spread(builder: Any, value: Any, lanes: int = LANES) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    single = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, _I32(0))
    return _shuffle(builder, single, single, [0] * lanes)


def _read(builder: Any, pointer: Any, offset: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(pointer, [offset]), kind.as_pointer()), align=1)


def _load(builder: Any, pointer: Any, offset: Any) -> Any:
    if pointer.type.pointee == _F32:
        return _read(builder, pointer, offset, _FLOATS)
    if pointer.type.pointee == _I8:
        return _from_fp8(builder, _read(builder, pointer, offset, ir.VectorType(_I8, LANES)))
    if pointer.type.pointee == _I32:
        words = _read(builder, pointer, offset, half := ir.VectorType(_I32, LANES // 2))
        low = builder.shl(words, half(16))
        high = builder.and_(words, half(-(2**16)))
        return builder.bitcast(_shuffle(builder, low, high, range(LANES)), _FLOATS)
    halves = _read(builder, pointer, offset, ir.VectorType(_I16, LANES))
    return builder.bitcast(builder.shl(builder.zext(halves, _INTS), _INTS(16)), _FLOATS)


def _from_fp8(builder: Any, codes: Any) -> Any:
    """Widen FP8 codes without float32's subnormal numbers, which are very slow."""
    bits = builder.shl(builder.sext(codes, _INTS), _INTS(20))
    normal = builder.bitcast(builder.add(builder.and_(bits, _INTS(0x7F << 20)), _INTS(120 << 23)), _FLOATS)
    subnormal = _fma(builder, normal, _F32(2.0), _F32(-(2.0**-6)))
    size = builder.select(builder.fcmp_ordered("<", subnormal, normal), subnormal, normal)
    return builder.bitcast(builder.or_(builder.bitcast(size, _INTS), builder.and_(bits, _INTS(-(2**31)))), _FLOATS)


def _to_fp8(builder: Any, number: Any) -> Any:
    sign = builder.and_(builder.lshr(builder.bitcast(number, _I32), _I32(24)), _I32(0x80))
    size = _call(builder, "llvm.fabs.f32", _F32, number)
    size = builder.select(builder.fcmp_ordered("<", size, _F32(448.0)), size, _F32(448.0))
    normal = builder.sub(_rounded_off(builder, builder.bitcast(size, _I32), 20), _I32(120 << 3))
    subnormal = builder.bitcast(builder.fadd(size, _F32(2.0**14)), _I32)  # The sum's last bit is worth 2^-9.
    code = builder.select(builder.fcmp_ordered("<", size, _F32(2.0**-6)), subnormal, normal)
    return builder.trunc(builder.or_(code, sign), _I8)


def _rounded_off(builder: Any, bits: Any, count: int) -> Any:
    """Drop the last `count` bits, rounding to the nearest and a tie to the even one."""
    words = bits.type
    tie_to_even = builder.and_(builder.lshr(bits, words(count)), words(1))
    return builder.lshr(builder.add(builder.add(bits, words(2 ** (count - 1) - 1)), tie_to_even), words(count))


def _fma(builder: Any, *values: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *(_spread(builder, value) for value in values))


def _larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := vector.type.count // 2) > 0:
        vector = combine(*(_shuffle(builder, vector, vector, range(start, start + half)) for start in (0, half)))
    return builder.extract_element(vector, _I32(0))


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


@_operation(types.int64)
def element_bytes(builder: Any, pointer: Any) -> Any:
    """Return the size of an element. It is a constant to the compiler, unlike an array's `itemsize`."""
    return ir.IntType(64)(4 if pointer.type.pointee == _F32 else pointer.type.pointee.width // 8)


def _vector_elements(builder: Any, pointer: Any) -> Any:
    return ir.IntType(64)(LANES // 2 if pointer.type.pointee == _I32 else LANES)


vector_elements = _operation(types.int64)(_vector_elements)


@_operation(types.int64)
def take_ticket(builder: Any, counter: Any) -> Any:
    """Add one to an int64 that threads share, and return what it was."""
    return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")


@_operation(types.void)
def prefetch(builder: Any, pointer: Any, byte_offset: Any) -> None:
    """Ask for a cache line. Any address is safe."""
    address = builder.gep(builder.bitcast(pointer, ir.IntType(8).as_pointer()), [byte_offset])
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(2), _I32(1))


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
    if pointer.type.pointee == _I8:
        value = _to_fp8(builder, value)
    if pointer.type.pointee == _I16:
        words, halves = (_I32, _I16) if value.type == _F32 else (_INTS, ir.VectorType(_I16, LANES))
        value = builder.trunc(_rounded_off(builder, builder.bitcast(value, words), 16), halves)
    builder.store(value, builder.bitcast(builder.gep(pointer, [offset]), value.type.as_pointer()), align=1)


@_operation(_VECTOR)
def multiply_add(builder: Any, total: Any, inputs: Any, panel: Any, depth: Any) -> Any:
    """Return `total + inputs[depth] * panel[depth]`. With bfloat16 inputs one instruction adds `depth + 1` too."""
    row = builder.mul(depth, _vector_elements(builder, panel))
    if inputs.type.pointee == _F32:
        return _fma(builder, _read(builder, inputs, depth, _F32), _load(builder, panel, row), total)
    register = ir.VectorType(_I32, 16)
    pair = _spread(builder, _read(builder, inputs, depth, _I32), 16)
    parts = []
    for lane in range(0, LANES, 16):
        weights = _read(builder, panel, builder.add(row, row.type(2 * lane)), register)
        part = _shuffle(builder, total, total, range(lane, lane + 16))
        # llvmlite has no bfloat type; LLVM upgrades this older signature, with pairs as int32.
        parts.append(_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", part.type, part, weights, pair))
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.count)
        parts = [_shuffle(builder, parts[at], parts[at + 1], lanes) for at in range(0, len(parts), 2)]
    return parts[0]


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
    return builder.fadd(_FLOATS(list(map(float, range(LANES)))), _spread(builder, builder.sitofp(first, _F32)))


@_operation(_VECTOR)
def low_bits_as_exponent(builder: Any, vector: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(vector, _INTS), _INTS(23)), _FLOATS)


@_operation(types.float32)
def sum_of(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, builder.fadd)


@_operation(types.float32)
def max_of(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, lambda first, second: _larger(builder, first, second))
