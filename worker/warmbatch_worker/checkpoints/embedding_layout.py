"""Reads what comes before and after an encoder's layers, mostly from sentence-transformers' files."""

import json
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

from warmbatch_worker.architectures.encoder_support import EncoderSupport, RotaryLayer, Visibility
from warmbatch_worker.architectures.table import architecture_of, encoder_support, model_types
from warmbatch_worker.checkpoints.classifier import Classifier, has_classifier_head, read_classifier
from warmbatch_worker.checkpoints.source import ModelSource, optional_file
from warmbatch_worker.checkpoints.unused_weights import check_has_no_head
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


class ChatInput(NamedTuple):
    """The model reads its prompt as a system message and its text as a user's, through its chat template."""

    has_parts: bool  # A message's content is a list of parts.
    options: dict[str, Any]  # For `apply_chat_template`.


@dataclass(frozen=True, kw_only=True)
class EmbeddingLayout:
    dimensions: int  # Of a vector, or a classifier's number of labels.
    visibility: tuple[Visibility, ...]  # For each layer.
    poolings: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    later: tuple[LaterLayer, ...] = ()
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # The name of one of the prompts.
    default_dimensions: int | None = None
    lower_case: bool = False
    trained_length: int | None = None
    chat: ChatInput | None = None
    has_head: bool = False  # The checkpoint holds transformers' head for sequence classification.
    classifier: Classifier | None = None  # Its logits come from that head, or from the later layers.

    @property
    def is_normalized(self) -> bool:
        return bool(self.later) and self.later[-1].kind == "Normalize"

    def why_not(self, task: str) -> str | None:
        """Return why the model cannot do what a row asks, as the rest of a sentence that begins with the model."""
        if self.classifier is None:
            if task == "embed":
                return None
            if task == "generate":
                return "makes embeddings and generates no text; use /v1/embeddings or --embed"
            kind = "a cross-encoder" if task == "rerank" else "a classifier"
            return f"makes embeddings, and has no head to {task} with; use {kind}"
        labels = len(self.classifier.labels)
        if task == "classify" or (task == "rerank" and labels == 1):
            return None
        if task == "rerank":
            return f"is a classifier with {labels:,} labels; use --classify, or a cross-encoder, which gives one score"
        made = "makes no embeddings" if task == "embed" else "generates no text"
        remedy = "--rerank, /v1/rerank, /v1/score or --classify" if labels == 1 else "--classify"
        return f"is a classifier or cross-encoder, and {made}; use {remedy}"


def check_architecture(name: str, config: Any, task: str) -> None:
    """Refuse a model type that the encoder engine does not run, or not with the head that the task needs."""
    support = architecture_of(config).encoder
    needs_head = task in ("rerank", "classify") or has_classifier_head(config)
    kind = f"{config.model_type} model"
    if support and _is_of_another_kind(config, support):
        kind += " of another kind"
    elif support and (support.head or not needs_head):
        if not has_classifier_head(config):
            check_has_no_head(name, config)
        return
    if needs_head:
        encoders = ", ".join(model_types(lambda each: each.encoder and each.encoder.head))
        raise Refused(f"{name} is a {kind}, and a classifier or cross-encoder must be one of these: {encoders}.")
    encoders = ", ".join(model_types(lambda each: each.encoder))
    raise Refused(f"{name} is a {kind}, and embeddings need one of these: {encoders}.")


def _is_of_another_kind(config: Any, support: EncoderSupport) -> bool:
    """Return whether the configuration asks for arithmetic that the encoder engine's layers do not have."""
    if isinstance(support.layer, RotaryLayer):
        rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
        # Several embedding models make a decoder see ahead, by a switch or with code of their own.
        is_rewired = not getattr(config, "is_causal", True) or "AutoModel" in getattr(config, "auto_map", {})
        return (support.is_decoder and is_rewired) or rope.get("rope_type") == "longrope"
    has_relative_keys = getattr(config, "position_embedding_type", None) in ("relative_key", "relative_key_query")
    return has_relative_keys or getattr(config, "is_decoder", False)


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
        return _read(source, config)
    except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise Refused(f"Cannot read the sentence-transformers files of {source.name} ({cause}).") from error


def _read(source: ModelSource, config: Any) -> EmbeddingLayout:
    support = encoder_support(config)
    modules = _json(source, "modules.json")
    transformer_config = (modules and _json(source, "sentence_bert_config.json")) or {}
    model_config = (modules and _json(source, "config_sentence_transformers.json")) or {}
    length = (_json(source, "tokenizer_config.json") or {}).get("model_max_length")
    layout = EmbeddingLayout(
        dimensions=config.hidden_size,
        visibility=tuple(support.visibility(config, _json(source, "config.json"))),
        prompts={name: text or "" for name, text in (model_config.get("prompts") or {}).items()},
        default_prompt=model_config.get("default_prompt_name"),
        default_dimensions=model_config.get("truncate_dim"),
        lower_case=bool(transformer_config.get("do_lower_case")),
        trained_length=transformer_config.get("max_seq_length") or (int(length) if length and length < 2**31 else None),
        chat=_chat_input(transformer_config),
    )
    task = transformer_config.get("transformer_task", "feature-extraction")
    if has_classifier_head(config):
        assert support.head
        if len(modules or []) > 1:
            raise Refused(f"{source.name} has both a classifier's head and modules after it; use a model with one.")
        layout = replace(layout, dimensions=config.num_labels, poolings=(support.head.pooling(config),), has_head=True)
    elif task != "feature-extraction":
        raise Refused(f"{source.name} is for {task}, which the encoder engine does not run; use another model.")
    elif modules:
        layout = _with_modules(layout, source, modules)
    elif layout.visibility[0].is_causal:
        raise Refused(
            f"{source.name} generates text, and has no sentence-transformers files that say how to pool its tokens; "
            "use a model that was trained to embed."
        )
    if not layout.has_head and model_config.get("model_type") != "CrossEncoder":
        return layout
    if layout.chat:
        raise Refused(f"{source.name} reads its texts through a chat template, as only an embedding model may here.")
    return replace(layout, classifier=read_classifier(source.name, config, layout.dimensions, model_config))


def _with_modules(layout: EmbeddingLayout, source: ModelSource, modules: list[dict[str, Any]]) -> EmbeddingLayout:
    kinds = _module_kinds(source, modules)
    pooling = _json(source, f"{modules[1]['path']}/config.json")
    poolings = _poolings(pooling, source.name)
    later = tuple(_later_layer(source, kind, each["path"]) for kind, each in zip(kinds[2:], modules[2:], strict=True))
    sizes = [
        layout.dimensions * len(poolings),
        *(each.config["out_features"] for each in later if each.kind == "Dense"),
    ]
    return replace(
        layout, dimensions=sizes[-1], poolings=poolings, pools_prompt=pooling.get("include_prompt", True), later=later
    )


def _module_kinds(source: ModelSource, modules: list[dict[str, Any]]) -> list[str]:
    """Return the modules' classes, or refuse one that is not supported in its place."""
    kinds = [each["type"].rpartition(".")[2] if _is_built_in(each["type"]) else each["type"] for each in modules]
    known = chain([("Transformer",), ("Pooling",)], repeat(_LATER_LAYERS))
    unknown = next((kind for kind, allowed in zip(kinds, known, strict=False) if kind not in allowed), None)
    if unknown or modules[0]["path"] not in ("", "."):
        raise Refused(
            f"{source.name} has the module {unknown or 'Transformer in a folder of its own'}, which is not "
            f"supported; use a model of a Transformer, a Pooling and any of {', '.join(_LATER_LAYERS)}."
        )
    return kinds


def _chat_input(transformer_config: dict[str, Any]) -> ChatInput | None:
    if (message := transformer_config.get("modality_config", {}).get("message")) is None:
        return None
    options = (transformer_config.get("processing_kwargs") or {}).get("chat_template", {})
    return ChatInput(has_parts=message.get("format") == "structured", options=options)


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
    if {config.get(f"module_{side}_name") for side in ("input", "output")} - {None, "sentence_embedding", "scores"}:
        raise Refused(f"The module {kind} of {source.name} works on tokens, which is not supported; use another model.")
    files = (optional_file(source, f"{folder}/{name}") for name in ("model.safetensors", "pytorch_model.bin"))
    if (weights := next(filter(None, files), None)) is None:
        raise Refused(f"{source.name} has no weights in {folder}; use a whole copy of the model.")
    return LaterLayer(kind, config, weights)


def _json(source: ModelSource, name: str) -> Any:
    path = optional_file(source, name)
    return path and json.loads(path.read_bytes())
