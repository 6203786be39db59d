"""The formats of quantized checkpoints that can be expanded, by their `quant_method`."""

from typing import Any

from warmbatch_worker.checkpoints.quantized.awq import AwqFormat
from warmbatch_worker.checkpoints.quantized.base import WeightFormat
from warmbatch_worker.checkpoints.quantized.compressed import CompressedTensorsFormat
from warmbatch_worker.checkpoints.quantized.description import method_of, quantization_of
from warmbatch_worker.checkpoints.quantized.fp8 import Fp8Format
from warmbatch_worker.checkpoints.quantized.mxfp4 import Mxfp4Format
from warmbatch_worker.errors import Refused, first_line, require
from warmbatch_worker.options import option_set_to

FORMATS: dict[str, type[WeightFormat]] = {
    "fp8": Fp8Format,
    "compressed-tensors": CompressedTensorsFormat,
    "awq": AwqFormat,
    "mxfp4": Mxfp4Format,
}


def check_method(name: str, config: Any) -> None:
    """Refuse a quantized checkpoint that neither a row of the table nor GPTQ's libraries can read."""
    method = method_of(config)
    bits = quantization_of(config).get("bits")
    if method is None or method in FORMATS or (method, bits) == ("gptq", 4):
        return
    raise Refused(
        f"{name} is a quantized checkpoint ({method}{f', {bits} bits' if bits else ''}), and only "
        f"{', '.join(FORMATS)} and 4-bit GPTQ are supported; {_remedy()}."
    )


def format_of(name: str, config: Any) -> WeightFormat | None:
    """Return the format of the model with that name, or None if it has no row. Refuse one that cannot be read."""
    method = method_of(config)
    if method not in FORMATS:
        return None
    kind = FORMATS[method]
    if kind.package:
        require(kind.package, f"The {method} checkpoint {name}", "quantized")
    try:
        return kind(quantization_of(config))
    except Exception as error:  # A description can be malformed in any way, and the library has errors of its own.
        raise Refused(f"Cannot read the {method} checkpoint {name}: {first_line(error)}; {_remedy()}.") from error


def _remedy() -> str:
    return f"use the unquantized model, or {option_set_to('engine', 'vllm')} if vLLM reads this one"
