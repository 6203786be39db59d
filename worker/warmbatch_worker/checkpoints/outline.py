"""Reads what decides a model's engine from its `config.json`, without transformers.

Importing transformers loads torch, and on Gaudi the engine's mode must be set before that.
"""

import json
from dataclasses import dataclass
from typing import Any

from warmbatch_worker.architectures.encoder_support import EncoderSupport
from warmbatch_worker.architectures.table import architecture_named
from warmbatch_worker.checkpoints.source import MODEL, ModelSource, optional_file

_GENERATING_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM")


@dataclass(frozen=True, kw_only=True)
class ModelOutline:
    """It stands in for a configuration of transformers, whose names the first three fields have."""

    model_type: str
    quantization_config: object
    use_sliding_window: bool
    runs_own_code: bool
    is_encoder: bool
    takes_images: bool


def read_outline(source: ModelSource) -> ModelOutline | None:
    """Return None if the file cannot be understood. The start-up then says what is wrong with it."""
    try:
        path = optional_file(source, MODEL.marker)
        config = dict(json.loads(path.read_bytes())) if path else {}
        architecture = architecture_named(config["model_type"])
        takes_images = architecture.vision is not None
        quantization = config.get("quantization_config")
        if architecture.has_text_model:
            config = dict(config.get("text_config") or config)  # Qwen2-VL's first checkpoints have it all in one.
            config["model_type"] = architecture.text_type or config["model_type"]
            architecture = architecture_named(config["model_type"])
        has_own_class = any(name in (config.get("auto_map") or {}) for name in _GENERATING_CLASSES)
        is_encoder = _is_encoder(source, config, architecture.encoder)
    except (OSError, RecursionError, KeyError, TypeError, ValueError):
        return None
    return ModelOutline(
        model_type=config["model_type"],
        quantization_config=quantization or config.get("quantization_config"),
        use_sliding_window=bool(config.get("use_sliding_window")),
        runs_own_code=has_own_class and source.trust_remote_code and not architecture.ignores_remote_code,
        is_encoder=is_encoder,
        takes_images=takes_images,
    )


def _is_encoder(source: ModelSource, config: dict[str, Any], support: EncoderSupport | None) -> bool:
    """Return whether the checkpoint is one for the encoder engine. Its type may have others that generate text."""
    if support is None:
        return False
    if support.is_decoder:
        path = optional_file(source, "modules.json")
        has_pooling = (
            any(each["type"].endswith(".Pooling") for each in json.loads(path.read_bytes())) if path else False
        )
        return has_pooling or bool(config.get("use_bidirectional_attention"))
    return support.encoder_class in (None, *(config.get("architectures") or [])) and not config.get("is_decoder")
