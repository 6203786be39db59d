"""Checkpoints of the compressed-tensors library, which llm-compressor writes. That library unpacks them."""

import re
from typing import Any

import torch
from torch import Tensor

from warmbatch_worker.checkpoints.quantized.base import (
    InputScheme,
    LayerScheme,
    Parts,
    WeightFormat,
    scales_by_row,
    short_name,
)

_PART = re.compile(r"\.(weight|input|output)_(packed|shape|scale|global_scale|zero_point|codebook)$")
# A pattern was written for the names of the model that was quantized, which had one of these prefixes.
_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.", "model.text_model.")
_WIDE_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class CompressedTensorsFormat(WeightFormat):
    package = "compressed_tensors"

    def __init__(self, described: dict[str, Any]) -> None:
        import pydantic
        from compressed_tensors.quantization import QuantizationConfig

        super().__init__(described)
        _check_only_quantized(described)
        try:
            self._config = QuantizationConfig.model_validate({"config_groups": {}} | described)
        except pydantic.ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from error
        self._schemes = {target: each for each in self._config.config_groups.values() for target in each.targets}
        self._targets = _Patterns(self._schemes)
        self._ignored = _Patterns(self._config.ignore or ())

    def weight_of(self, key: str) -> str | None:
        return _PART.sub(".weight", key) if _PART.search(key) else None

    def expand(self, name: str, parts: Parts) -> Tensor:
        scheme = self._library_scheme(name.removesuffix(".weight"))
        if scheme is None:
            raise ValueError("it has scales, but is among no group's targets")
        if scheme.weights is None:
            return parts["weight"]
        compressor = self._compressor(scheme)
        # The library computes in the scales' type.
        state = {part: each.float() if each.dtype in _WIDE_TYPES else each for part, each in parts.items()}
        if "weight" in parts and parts["weight"].dtype in _WIDE_TYPES:  # It was saved before it was rounded.
            state = compressor.compress(state, scheme)
        for part in compressor.compression_param_names(scheme):
            if part.startswith("weight") and part not in state:  # It would take a missing zero point for zero.
                raise KeyError(part)
        weight: Tensor = compressor.decompress(state, scheme)["weight"]
        return weight

    def scheme(self, layer: str) -> LayerScheme:
        scheme = self._library_scheme(layer)
        if scheme is None or (inputs := _input_scheme(scheme.input_activations)) is None:
            return LayerScheme()
        weights = scheme.weights
        if weights is None or not (_is_fp8(weights) and weights.symmetric and inputs.is_fp8):
            return LayerScheme(inputs=inputs, has_int8_product=_has_int8_product(scheme))
        if weights.strategy == "block":
            has_same_groups = weights.block_structure[1] == inputs.group_size
        else:
            has_same_groups = weights.strategy in ("tensor", "channel") and inputs.group_size is None
        return LayerScheme(inputs=inputs, has_fp8_product=has_same_groups)

    def is_excluded(self, layer: str) -> bool:
        return self._ignored.first_match(layer) is not None

    def weight_scales(self, layer: str, parts: Parts) -> Tensor:
        block = self._library_scheme(layer).weights.block_structure
        return scales_by_row(parts["weight_scale"], parts["weight"], block and tuple(block))

    def has_int8_products(self) -> bool:
        return any(map(_has_int8_product, self._config.config_groups.values()))

    def rounds_expanded_inputs(self) -> bool:
        return any(scheme.input_activations for scheme in self._config.config_groups.values())

    def rounding_we_lack(self) -> str | None:
        if self._config.kv_cache_scheme:
            return "its KV cache with scales of its own"
        for scheme in self._config.config_groups.values():
            inputs = scheme.input_activations
            if scheme.output_activations:
                return "its layers' outputs"
            if inputs and scheme.weights is None:
                return f"the inputs of {scheme.targets[0]}, whose weights are not quantized"
            if inputs and _input_scheme(inputs) is None:
                kind = "dynamic" if inputs.dynamic else "static"
                return f"its layers' inputs to {inputs.num_bits} bits with a {kind} scale for each {inputs.strategy}"
        return None

    def _library_scheme(self, layer: str) -> Any:
        """Return the scheme of the target that is most exact: a name, then a regular expression, then a class."""
        kind = "Embedding" if re.search(r"(embed_tokens|embed_in|embeddings?|wte|wpe)$", layer) else "Linear"
        return self._schemes.get(self._targets.first_match(layer) or kind)

    def _compressor(self, scheme: Any) -> Any:
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.compressors.format import infer_module_format

        layout = scheme.format or self._config.format
        if layout in ("dense", "fakequant", "mixed-precision"):
            layout = infer_module_format(torch.nn.Linear, scheme)
        return BaseCompressor.get_value_from_registry(getattr(layout, "value", layout))


class _Patterns:
    """A list of targets, or of layers to ignore."""

    def __init__(self, patterns: Any) -> None:
        self._names = {short_name(each): each for each in patterns if not each.startswith("re:")}
        self._expressions = {each: re.compile(each[3:]) for each in sorted(patterns) if each.startswith("re:")}

    def first_match(self, layer: str) -> str | None:
        short = short_name(layer)
        names = [prefix + short for prefix in _PREFIXES]
        matching = (each for each, expression in self._expressions.items() if any(map(expression.match, names)))
        return self._names.get(short) or next(matching, None)


def _check_only_quantized(described: dict[str, Any]) -> None:
    """Refuse what the library would add to the model beside quantized layers."""
    if (layout := (described.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"its weights are sparse ({layout})")
    for scheme in (described.get("transform_config") or {}).get("config_groups", {}).values():
        if any(not each["location"].startswith("weight_") for each in scheme["apply"]):
            raise ValueError(f"it transforms its activations while it runs ({scheme['type']})")


def _input_scheme(inputs: Any) -> InputScheme | None:
    """Return None for a scheme that we lack. A dynamic scale for a whole tensor would tie a batch's rows together."""
    if inputs is None or inputs.num_bits != 8 or inputs.scale_dtype not in (None, *_WIDE_TYPES):
        return None
    if _is_fp8(inputs) and not inputs.symmetric:
        return None
    if inputs.strategy not in (("token", "group") if inputs.dynamic else ("tensor",)):
        return None
    return InputScheme(
        is_fp8=_is_fp8(inputs),
        is_static=not inputs.dynamic,
        is_symmetric=inputs.symmetric,
        group_size=inputs.group_size if inputs.strategy == "group" else None,
    )


def _has_int8_product(scheme: Any) -> bool:
    weights = scheme.weights
    if weights is None or _input_scheme(scheme.input_activations) != InputScheme(is_fp8=False):
        return False
    is_int8 = weights.type == "int" and weights.num_bits == 8
    return bool(is_int8 and weights.symmetric and weights.strategy in ("tensor", "channel"))


def _is_fp8(arguments: Any) -> bool:
    return bool(arguments.type == "float" and arguments.num_bits == 8)
