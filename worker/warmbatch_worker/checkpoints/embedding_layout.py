"""Reads what sentence-transformers' files say comes before and after an embedding model."""

import json
from dataclasses import dataclass, field
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

from warmbatch_worker.architectures.table import architecture_of, encoder_support, model_types
from warmbatch_worker.checkpoints.source import ModelSource, optional_file
from warmbatch_worker.errors import Refused, first_line
from warmbatch_worker.options import option_name

POOLINGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_LATER_LAYERS = ("Dense", "LayerNorm", "Normalize", "Dropout")
_USUAL_CONTEXT = 512


class LaterLayer(NamedTuple):
    """A module that works on the pooled vector."""

    kind: str
    config: dict[str, Any]
    weights: Path | None


@dataclass(frozen=True)
class EmbeddingLayout:
    dimensions: int
    poolings: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    later: tuple[LaterLayer, ...] = ()
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # The name of one of the prompts.
    default_dimensions: int | None = None
    lower_case: bool = False
    trained_length: int | None = None

    @property
    def is_normalized(self) -> bool:
        return bool(self.later) and self.later[-1].kind == "Normalize"


def check_architecture(name: str, config: Any) -> None:
    is_supported_type = architecture_of(config).encoder is not None
    has_relative_keys = getattr(config, "position_embedding_type", None) in ("relative_key", "relative_key_query")
    is_other_kind = getattr(config, "is_decoder", False) or has_relative_keys
    if is_supported_type and not is_other_kind:
        return
    kind = f"{config.model_type} model of another kind" if is_other_kind else f"{config.model_type} model"
    encoders = ", ".join(model_types(lambda each: each.encoder))
    raise Refused(f"{name} is a {kind}, and embeddings need one of these encoders: {encoders}.")


def longest_text(config: Any) -> int | None:
    """Return the most tokens in a text. Some architectures do not count their positions from 0."""
    positions = getattr(config, "max_position_embeddings", None)
    return positions and positions - encoder_support(config).first_position(config)


def context_length(layout: EmbeddingLayout, config: Any, requested: int | None) -> int:
    longest = longest_text(config)
    if requested and longest and requested > longest:
        raise Refused(
            f"{option_name('max_model_len')} is {requested:,}, but the model has {longest:,} positions; lower it."
        )
    return requested or min(filter(None, (layout.trained_length, longest)), default=_USUAL_CONTEXT)


def read_layout(source: ModelSource, config: Any) -> EmbeddingLayout:
    """Read the layout. Without its files, a text's vector is the mean of its tokens' vectors."""
    try:
        return _read(source, config.hidden_size)
    except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise Refused(f"Cannot read the sentence-transformers files of {source.name} ({cause}).") from error


def _read(source: ModelSource, width: int) -> EmbeddingLayout:
    length = (_json(source, "tokenizer_config.json") or {}).get("model_max_length")
    length = int(length) if length and length < 2**31 else None
    if (modules := _json(source, "modules.json")) is None:
        return EmbeddingLayout(width, trained_length=length)
    kinds = [each["type"].rpartition(".")[2] if _is_built_in(each["type"]) else each["type"] for each in modules]
    known = chain([("Transformer",), ("Pooling",)], repeat(_LATER_LAYERS))
    unknown = next((kind for kind, allowed in zip(kinds, known, strict=False) if kind not in allowed), None)
    if unknown or modules[0]["path"] not in ("", "."):
        raise Refused(
            f"{source.name} has the module {unknown or 'Transformer in a folder of its own'}, which is not "
            f"supported; use a model of a Transformer, a Pooling and any of {', '.join(_LATER_LAYERS)}."
        )
    pooling = _json(source, f"{modules[1]['path']}/config.json")
    poolings = _poolings(pooling, source.name)
    later = tuple(_later_layer(source, kind, each["path"]) for kind, each in zip(kinds[2:], modules[2:], strict=True))
    sizes = [width * len(poolings), *(each.config["out_features"] for each in later if each.kind == "Dense")]
    transformer_config = _json(source, "sentence_bert_config.json") or {}
    model_config = _json(source, "config_sentence_transformers.json") or {}
    if transformer_config.get("transformer_task", "feature-extraction") != "feature-extraction":
        raise Refused(
            f"{source.name} is for {transformer_config['transformer_task']}, and not for embeddings; use another model."
        )
    return EmbeddingLayout(
        dimensions=sizes[-1],
        poolings=poolings,
        pools_prompt=pooling.get("include_prompt", True),
        later=later,
        prompts={name: text or "" for name, text in (model_config.get("prompts") or {}).items()},
        default_prompt=model_config.get("default_prompt_name"),
        default_dimensions=model_config.get("truncate_dim"),
        lower_case=bool(transformer_config.get("do_lower_case")),
        trained_length=transformer_config.get("max_seq_length") or length,
    )


def _is_built_in(kind: str) -> bool:
    return kind.startswith("sentence_transformers.")


def _poolings(config: dict[str, Any], name: str) -> tuple[str, ...]:
    modes = config.get("pooling_mode") or [mode for key, mode in POOLINGS.items() if config.get(key)] or "mean"
    poolings = (modes,) if isinstance(modes, str) else tuple(modes)
    if unknown := set(poolings) - set(POOLINGS.values()):
        raise Refused(f"{name} pools by {min(unknown)}, which is not supported; use another model.")
    return poolings


def _later_layer(source: ModelSource, kind: str, folder: str) -> LaterLayer:
    if kind in ("Normalize", "Dropout"):
        return LaterLayer(kind, {}, None)
    config = _json(source, f"{folder}/config.json")
    if {config.get(f"module_{side}_name") for side in ("input", "output")} - {None, "sentence_embedding"}:
        raise Refused(f"The module {kind} of {source.name} works on tokens, which is not supported; use another model.")
    files = (optional_file(source, f"{folder}/{name}") for name in ("model.safetensors", "pytorch_model.bin"))
    if (weights := next(filter(None, files), None)) is None:
        raise Refused(f"{source.name} has no weights in {folder}; use a whole copy of the model.")
    return LaterLayer(kind, config, weights)


def _json(source: ModelSource, name: str) -> Any:
    path = optional_file(source, name)
    return path and json.loads(path.read_bytes())
