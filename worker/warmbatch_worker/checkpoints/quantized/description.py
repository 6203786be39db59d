"""Reads a configuration's `quantization_config` without torch, since it has a part in the choice of an engine."""

from typing import Any


def quantization_of(config: Any) -> dict[str, Any]:
    """Return the description, which is empty for a model that is not quantized."""
    described = getattr(config, "quantization_config", None)
    if not described:
        return {}
    if isinstance(described, dict):
        return described
    # Transformers turns it into an object when it loads the model.
    return dict(described.to_dict()) if hasattr(described, "to_dict") else {"quant_method": "unnamed"}


def method_of(config: Any) -> str | None:
    described = quantization_of(config)
    return str(described.get("quant_method", "unnamed")) if described else None


def is_gptq(config: Any) -> bool:
    return method_of(config) == "gptq"


def is_for_fp8_products(config: Any) -> bool:
    """Return whether any layer has both its weights and its inputs in FP8."""
    if method_of(config) != "compressed-tensors":
        return method_of(config) == "fp8"
    groups = quantization_of(config).get("config_groups")
    schemes = [each for each in groups.values() if isinstance(each, dict)] if isinstance(groups, dict) else []
    return any(_is_fp8(each.get("weights")) and _is_fp8(each.get("input_activations")) for each in schemes)


def _is_fp8(arguments: object) -> bool:
    return isinstance(arguments, dict) and (arguments.get("type"), arguments.get("num_bits")) == ("float", 8)
