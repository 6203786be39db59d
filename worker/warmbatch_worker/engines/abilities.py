"""What each generating engine can do on each device. Refusals come from here, and a test holds the docs to it."""

from collections.abc import Iterable
from enum import StrEnum

from warmbatch_worker.engines.base import Sample
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.loading.source import Models
from warmbatch_worker.settings import WorkerSettings


class Feature(StrEnum):
    # Of a row.
    SAMPLING = "sampling, penalties and stop strings"
    LOGPROBS = "`logprobs`"
    PROMPT_SCORES = "`prompt_logprobs` and --score"
    CONSTRAINTS = "constraints and tools"
    GUIDED_THINKING = "thinking under a budget or before a constraint"
    # Of a worker.
    SEARCHES = "beams and other searches"
    SPECULATION = "--speculate"
    ONE_ADAPTER = "an adapter for all rows"
    ROW_ADAPTERS = "--adapter NAME=PATH"
    FP8 = "FP8 weights"
    FP8_CACHE = "--kv-cache-dtype fp8"
    TENSOR_PARALLEL = "--tensor-parallel"
    EXPERT_PARALLEL = "--enable-expert-parallel"
    NEW_WEIGHTS = "new weights without a restart"


DEVICES = ("cpu", "cuda", "hpu")
_COMMON = dict.fromkeys((Feature.SAMPLING, Feature.LOGPROBS, Feature.CONSTRAINTS, Feature.TENSOR_PARALLEL), DEVICES)
_OF_OURS = {
    **dict.fromkeys((Feature.GUIDED_THINKING, Feature.ONE_ADAPTER, Feature.NEW_WEIGHTS), DEVICES),
    Feature.FP8: ("cpu", "hpu"),
}
_OF_PAGED = dict.fromkeys((Feature.PROMPT_SCORES, Feature.SPECULATION, Feature.ROW_ADAPTERS), DEVICES)

ABILITIES: dict[str, dict[Feature, tuple[str, ...]]] = {
    "planned": {
        **_COMMON | _OF_OURS | _OF_PAGED,
        Feature.FP8_CACHE: ("cpu", "cuda"),  # Gaudi 2's FP8 is another format.
        Feature.EXPERT_PARALLEL: ("cpu", "cuda"),  # An expert's tokens have no static shape.
    },
    "padded": {**_COMMON | _OF_OURS, Feature.SEARCHES: DEVICES},
    "vllm": {
        **_COMMON | _OF_PAGED,
        **dict.fromkeys((Feature.FP8_CACHE, Feature.EXPERT_PARALLEL), ("cuda", "hpu")),
        Feature.FP8: ("hpu",),
    },
}


def wants_encoder(settings: WorkerSettings, is_encoder: bool) -> bool:
    wishes = {settings.task == "embed"} if settings.task != "auto" else set()
    wishes |= {settings.engine == "encoder"} if settings.engine != "auto" else set()
    if len(wishes) > 1:
        asked = "embeddings" if settings.task == "embed" else "text"
        raise Refused(f"The rows ask for {asked}, which --engine {settings.engine} does not make; leave it out.")
    return wishes.pop() if wishes else is_encoder


def wanted_features(settings: WorkerSettings, models: Models) -> list[Feature]:
    wishes = {
        Feature.PROMPT_SCORES: settings.task == "score",
        Feature.SEARCHES: settings.decoding.is_search,
        Feature.SPECULATION: settings.speculate,
        Feature.ONE_ADAPTER: models.adapter,
        Feature.ROW_ADAPTERS: models.row_adapters,
        Feature.FP8: settings.fp8,
        Feature.FP8_CACHE: settings.kv_cache_dtype == "fp8",
        Feature.TENSOR_PARALLEL: settings.tensor_parallel > 1,
        Feature.EXPERT_PARALLEL: settings.enable_expert_parallel,
        Feature.NEW_WEIGHTS: settings.takes_new_weights,
    }
    return [feature for feature, is_wanted in wishes.items() if is_wanted]


def check_features(engine: str, device: str, features: Iterable[Feature], ruled_out: str | None = None) -> None:
    """`ruled_out` is why the planned engine is no remedy."""
    for feature in features:
        able = [name for name, own in ABILITIES.items() if device in own.get(feature, ())]
        if engine not in able:
            others = [name for name in able if not (ruled_out and name == "planned")]
            remedy = f"use --engine {' or '.join(others)}" if others else "leave it out"
            aside = f" (the planned engine cannot be used: {ruled_out})" if ruled_out and "planned" in able else ""
            raise Refused(f"On {device}, the {engine} engine does not support {feature}{aside}; {remedy}.")


def check_sample(engine: str, sample: Sample) -> None:
    """A row's features are the same on every device."""
    wishes = {
        Feature.PROMPT_SCORES: (sample.prompt_logprobs is not None, "prompt_logprobs"),
        Feature.GUIDED_THINKING: (sample.guide and sample.guide.plain_grammar is None, "thinking_token_budget"),
    }
    for feature, (is_wanted, field) in wishes.items():
        if is_wanted and feature not in ABILITIES[engine]:
            message = f"The {engine} engine does not support {feature}; use the planned one."
            raise BadRequest(message, field, "unsupported_value")
