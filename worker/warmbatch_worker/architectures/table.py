"""Looks up a model type's row."""

from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from warmbatch_worker.architectures.composites import COMPOSITES
from warmbatch_worker.architectures.decoders import DECODERS
from warmbatch_worker.architectures.encoder_support import EncoderSupport
from warmbatch_worker.architectures.encoders import DECODER_EMBEDDERS, ENCODERS
from warmbatch_worker.architectures.row import Architecture, PlannedSupport

ARCHITECTURES = DECODERS | COMPOSITES | ENCODERS
ARCHITECTURES |= {name: replace(ARCHITECTURES[name], encoder=part) for name, part in DECODER_EMBEDDERS.items()}
_UNLISTED = Architecture()


def architecture_named(model_type: str) -> Architecture:
    """Return a model type's row. A type that is not listed gets a row that claims nothing."""
    return ARCHITECTURES.get(model_type, _UNLISTED)


def architecture_of(config: Any) -> Architecture:
    """Return the row for a model's configuration."""
    return architecture_named(config.model_type)


def planned_support(config: Any) -> PlannedSupport:
    """Return the planned engine's part of the row. For a type without one, it is a guess that a trial must confirm."""
    return architecture_of(config).planned or PlannedSupport(
        is_listed=False,
        mixture_of_experts=any("experts" in name and value for name, value in vars(config).items() if name[0] != "_"),
        divides_logits=getattr(config, "logits_scaling", None) is not None,
        multiplies_logits=getattr(config, "logit_scale", None) is not None,
    )


def encoder_support(config: Any) -> EncoderSupport:
    """Return the encoder engine's part of the row, for a model that has been accepted for that engine."""
    encoder = architecture_of(config).encoder
    assert encoder is not None
    return encoder


def model_types(has_support: Callable[[Architecture], object]) -> list[str]:
    """Return the model types whose rows pass a test, in alphabetical order."""
    return sorted(name for name, architecture in ARCHITECTURES.items() if has_support(architecture))


def why_not_planned(config: Any) -> str | None:
    """Return why the planned engine cannot run a model's architecture without a trial, or None if it can."""
    planned = architecture_of(config).planned
    if planned is None:
        return f"it has no row for {config.model_type} models"
    if _transformers_major_version() < planned.min_transformers:
        return f"it runs {config.model_type} models only with transformers {planned.min_transformers}"
    return None


def _transformers_major_version() -> int:
    return int(version("transformers").partition(".")[0])
