"""Converts to and from FP8 (E4M3) in bytes. Triton has that type only on cards that multiply in it."""

import triton
import triton.language as tl


@triton.jit
def encode(values: tl.tensor) -> tl.tensor:
    """Round float32 to the nearest FP8 value, or to the even one of two. Beyond 448 it saturates."""
    magnitude = tl.minimum(tl.abs(values), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    # This keeps 3 of the mantissa's 23 bits, and takes the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # The last bit of 2**14 is worth 2**-9, as that of a subnormal is. So the addition does the rounding.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(values == values, tl.where(magnitude < 0.015625, subnormal, normal), 0x7F)
    return (code | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def decode(stored: tl.tensor) -> tl.tensor:
    """Return the values in float16. With its bits moved into one of those, a value is 256 times too small."""
    code = stored.to(tl.uint16)
    magnitude = tl.where((code & 0x7F) == 0x7F, 0x7E00, (code & 0x7F) << 7)  # That code is the NaN.
    return (magnitude | ((code & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def stored_form(values: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """Return the values as the pointer's tensor holds them. Bytes stand for FP8."""
    if pointer.dtype.element_ty == tl.uint8:
        stored = encode(values.to(tl.float32))
    else:
        stored = values.to(pointer.dtype.element_ty)
    return stored
