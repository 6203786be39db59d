"""Short ways to write LLVM's instructions."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
F32 = ir.FloatType()


def call(builder: Any, name: str, returns: Any, *values: Any) -> Any:
    signature = ir.FunctionType(returns, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def spread(builder: Any, value: Any, lanes: int) -> Any:
    """Return a vector with the number in every lane. A vector is returned as it is."""
    if isinstance(value.type, ir.VectorType):
        return value
    single = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
    return shuffle(builder, single, single, [0] * lanes)


def read(builder: Any, pointer: Any, offset: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(pointer, [offset]), kind.as_pointer()), align=1)


def write(builder: Any, pointer: Any, offset: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(pointer, [offset]), value.type.as_pointer()), align=1)


def in_parts(builder: Any, vector: Any, lanes: int, change: Callable[[Any, int], Any]) -> Any:
    """Apply an instruction that takes only so many lanes. `change` gets each part and the number of its first lane."""
    starts = range(0, vector.type.count, lanes)
    parts = [change(shuffle(builder, vector, vector, range(start, start + lanes)), start) for start in starts]
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [shuffle(builder, parts[at], parts[at + 1], both) for at in range(0, len(parts), 2)]
    return parts[0]
