"""What each generating engine can do on each device. Refusals come from here, and a test holds the docs to it."""

from collections.abc import Iterable
from enum import StrEnum

from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.loading.source import Models
from warmbatch_worker.request import Sampling


class Feature(StrEnum):
    # Of a row.
    SAMPLING = "sampling, penalties and stop strings"
    LOGIT_RULES = "`logit_bias`, `min_p`, `min_tokens` and `bad_words`"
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


_PLAIN_SAMPLING = (
    *("temperature", "top_p", "top_k", "allowed_token_ids"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
DEVICES = ("cpu", "cuda", "hpu")
_COMMON = dict.fromkeys((Feature.SAMPLING, Feature.LOGPROBS, Feature.CONSTRAINTS, Feature.TENSOR_PARALLEL), DEVICES)
_OF_OURS = {
    **dict.fromkeys((Feature.LOGIT_RULES, Feature.GUIDED_THINKING, Feature.ONE_ADAPTER, Feature.NEW_WEIGHTS), DEVICES),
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
        # vllm-gaudi never updates vLLM's logits processors, and looks up bad words by another row's place in a batch.
        Feature.LOGIT_RULES: ("cpu", "cuda"),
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


def check_sequence(engine: str, device: str, sequence: Sequence) -> None:
    """Raise `BadRequest` for a field that the engine would not honour on the device."""
    wanted = [(Feature.LOGIT_RULES, field) for field in _logit_rules(sequence)]
    if sequence.prompt_logprobs is not None:
        wanted.append((Feature.PROMPT_SCORES, "prompt_logprobs"))
    if sequence.grammar_state and sequence.grammar_state.plain_grammar is None:
        wanted.append((Feature.GUIDED_THINKING, "thinking_token_budget"))
    for feature, field in wanted:
        if device not in ABILITIES[engine].get(feature, ()):
            lacking = f"`{field}`" if feature == Feature.LOGIT_RULES else feature
            message = f"On {device}, the {engine} engine does not support {lacking}; use the planned one."
            raise BadRequest(message, field, "unsupported_value")


def _logit_rules(sequence: Sequence) -> list[str]:
    """Return the row's fields of that feature. One that is added to `Sampling` counts until it is named as plain."""
    sampling, default = sequence.params.sampling, Sampling()
    others = (name for name in Sampling.__struct_fields__ if name not in _PLAIN_SAMPLING)
    names = [name for name in others if getattr(sampling, name) != getattr(default, name)]
    if sampling.temperature == 0 and "min_p" in names:  # It never rules out the likeliest token.
        names.remove("min_p")
    if sequence.params.min_tokens:
        names.append("min_tokens")
    return names
