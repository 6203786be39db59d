"""Decides whether a worker takes images, and loads what it needs for them."""

from functools import partial
from typing import Any, NamedTuple

import torch

from warmbatch_worker.architectures.table import architecture_of
from warmbatch_worker.checkpoints.model import read_hf_config
from warmbatch_worker.checkpoints.source import SKELETON, ModelSource
from warmbatch_worker.checkpoints.vision import count_vision_parameters, load_image_processor, load_vision_model
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import as_flag, option_set_to, spelling
from warmbatch_worker.text.images import ImageFacts


class Vision(NamedTuple):
    facts: ImageFacts | None = None
    model: Any = None


def image_facts(source: ModelSource, engine: str, *, has_static_shapes: bool = False) -> ImageFacts | None:
    """Return what the processor must know of the model's images, or None for a model of text alone."""
    try:
        config = read_hf_config(source)
    except Refused:  # vLLM runs some models that transformers has no configuration for.
        return None
    if getattr(config, "image_token_id", None) is None:
        return None
    with spelling(as_flag):  # It becomes a row's result, which must be the same whoever started the worker.
        obstacle = _obstacle(config, engine, has_static_shapes)
    vision = architecture_of(config).vision
    return ImageFacts(
        load_processor=partial(load_image_processor, source),
        token=config.image_token_id,
        is_bidirectional=bool(vision and vision.is_bidirectional),
        has_grid=bool(vision and vision.three_axes),
        obstacle=obstacle,
    )


def image_facts_of(resolved: ResolvedConfig) -> ImageFacts | None:
    is_static = resolved.device == "hpu" or bool(resolved.settings.static_shapes)
    return image_facts(resolved.models.main, resolved.engine, has_static_shapes=is_static)


def load_vision(resolved: ResolvedConfig) -> Vision:
    """Load the vision encoder onto the host, if the worker takes images. Without a usable one it still answers text."""
    facts = image_facts_of(resolved)
    if facts is None or facts.obstacle or resolved.models.main.kind == SKELETON:
        return Vision(facts)
    try:
        return Vision(facts, load_vision_model(resolved.models.main, getattr(torch, resolved.dtype)))
    except Refused as error:
        return Vision(facts._replace(obstacle=str(error)))


def vision_parameters(resolved: ResolvedConfig) -> int:
    """Return what `load_vision` adds to the parameters that the ranks share. The first rank holds all of it."""
    facts = None if resolved.embedding else image_facts_of(resolved)
    if facts is None or facts.obstacle:
        return 0
    return count_vision_parameters(resolved.models.main) * resolved.ranks


def _obstacle(config: Any, engine: str, has_static_shapes: bool) -> str | None:
    if engine == "vllm":
        return None
    vision = architecture_of(config).vision
    vllm = option_set_to("engine", "vllm")
    if vision is None:
        return f"Only vLLM shows images to {config.model_type} models; use {vllm}."
    if vision.is_bidirectional and has_static_shapes:
        return f"In static shapes, as on Gaudi, only vLLM shows images to {config.model_type} models; use {vllm}."
    if engine != "planned":
        return f"The {engine} engine takes no images; use {option_set_to('engine', 'planned')} or vllm."
    return None
