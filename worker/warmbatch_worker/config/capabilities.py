"""What each engine can do on each device. The refusals come from these tables, and a test holds the docs to them."""

from dataclasses import dataclass
from enum import StrEnum

from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.settings import (
    DecodingOptions,
    GaudiOptions,
    LoadingOptions,
    WorkerSettings,
    given_options,
)
from warmbatch_worker.options import declared_options

DEVICES = ("cpu", "cuda", "hpu")
GENERATING_ENGINES = ("planned", "padded", "vllm")
_GAUDI = ("hpu",)
_NOT_GAUDI = ("cpu", "cuda")


@dataclass(frozen=True, kw_only=True)
class Support:
    """The devices on which each engine has something."""

    planned: tuple[str, ...] = ()
    padded: tuple[str, ...] = ()
    vllm: tuple[str, ...] = ()
    encoder: tuple[str, ...] = ()

    def devices(self, engine: str) -> tuple[str, ...]:
        devices: tuple[str, ...] = getattr(self, engine)
        return devices

    def engines(self, device: str) -> list[str]:
        return [engine for engine in (*GENERATING_ENGINES, "encoder") if device in self.devices(engine)]


class Feature(StrEnum):
    # A row asks for these.
    SAMPLING = "sampling, penalties and stop strings"
    LOGIT_RULES = "`logit_bias`, `min_p`, `min_tokens` and `bad_words`"
    LOGPROBS = "`logprobs`"
    PROMPT_SCORES = "`prompt_logprobs` and --score"
    CONSTRAINTS = "constraints and tools"
    GUIDED_THINKING = "thinking under a budget or before a constraint"
    # A worker's options ask for these.
    SEARCHES = "beams and other searches"
    SPECULATION = "--speculate"
    ONE_ADAPTER = "an adapter for all rows"
    ROW_ADAPTERS = "--adapter NAME=PATH"
    FP8 = "FP8 weights"
    INT8 = "--quantize int8"
    FP8_CACHE = "--kv-cache-dtype fp8"
    TENSOR_PARALLEL = "--tensor-parallel"
    EXPERT_PARALLEL = "--enable-expert-parallel"
    NEW_WEIGHTS = "new weights without a restart"


FEATURES: dict[Feature, Support] = {
    Feature.SAMPLING: Support(planned=DEVICES, padded=DEVICES, vllm=DEVICES),
    # vllm-gaudi never updates vLLM's logits processors, and looks up bad words by another row's place in a batch.
    Feature.LOGIT_RULES: Support(planned=DEVICES, padded=DEVICES, vllm=_NOT_GAUDI),
    Feature.LOGPROBS: Support(planned=DEVICES, padded=DEVICES, vllm=DEVICES),
    Feature.PROMPT_SCORES: Support(planned=DEVICES, vllm=DEVICES),
    Feature.CONSTRAINTS: Support(planned=DEVICES, padded=DEVICES, vllm=DEVICES),
    Feature.GUIDED_THINKING: Support(planned=DEVICES, padded=DEVICES),
    Feature.SEARCHES: Support(padded=DEVICES),
    Feature.SPECULATION: Support(planned=DEVICES, vllm=DEVICES),
    Feature.ONE_ADAPTER: Support(planned=DEVICES, padded=DEVICES),
    Feature.ROW_ADAPTERS: Support(planned=DEVICES, vllm=DEVICES),
    Feature.FP8: Support(planned=DEVICES, padded=DEVICES, vllm=_GAUDI),
    Feature.INT8: Support(planned=("cpu",)),
    Feature.FP8_CACHE: Support(planned=DEVICES, vllm=("cuda", "hpu")),
    Feature.TENSOR_PARALLEL: Support(planned=DEVICES, padded=DEVICES, vllm=DEVICES),
    Feature.EXPERT_PARALLEL: Support(planned=DEVICES, vllm=("cuda", "hpu")),
    Feature.NEW_WEIGHTS: Support(planned=DEVICES, padded=DEVICES),
}

# The keys are the names that `given_options` returns. A switch that is off has its own row only where it differs.
# An option without a row is honoured everywhere, or asks for one of the features above.
OPTIONS: dict[str, Support] = {
    **dict.fromkeys(declared_options(LoadingOptions), Support(planned=DEVICES, padded=DEVICES)),
    **dict.fromkeys(declared_options(DecodingOptions), Support(padded=DEVICES)),
    **dict.fromkeys(declared_options(GaudiOptions), Support(padded=_GAUDI)),
    **dict.fromkeys(("enforce_eager", "use_triton"), Support(planned=("cuda",))),
    "hpu_mode": Support(planned=_GAUDI, padded=_GAUDI, encoder=_GAUDI),
    "use_flash_attention": Support(planned=_GAUDI, padded=_GAUDI),
    "const_serialization": Support(planned=_GAUDI, padded=_GAUDI, encoder=_GAUDI),
    "verbose_workers": Support(planned=DEVICES, padded=DEVICES, encoder=DEVICES),
    "static_shapes": Support(planned=DEVICES, padded=_GAUDI, encoder=DEVICES),
    "no_static_shapes": Support(planned=_NOT_GAUDI, padded=_GAUDI, encoder=_NOT_GAUDI),
    # vllm-gaudi never reads it, and sizes the cache by the share of memory alone.
    "kv_cache_memory_bytes": Support(planned=DEVICES, padded=DEVICES, vllm=_NOT_GAUDI),
    "gpu_memory_utilization": Support(planned=DEVICES, padded=DEVICES, vllm=DEVICES),
    "threads": Support(planned=DEVICES, padded=DEVICES, encoder=DEVICES),
    "self_check_tolerance": Support(planned=DEVICES, padded=DEVICES, encoder=DEVICES),
    "parallel_strategy": Support(planned=DEVICES, padded=DEVICES),
    "data_parallel": Support(encoder=DEVICES),
    "pipeline_parallel": Support(encoder=DEVICES),
    "layer_partition": Support(encoder=DEVICES),
    "inc_weights": Support(planned=DEVICES, padded=DEVICES),
}


def wanted_features(settings: WorkerSettings, models: Models) -> list[Feature]:
    """Return the features that a worker's options ask for."""
    is_wanted = {
        Feature.PROMPT_SCORES: settings.task == "score",
        Feature.SEARCHES: settings.decoding.is_search,
        Feature.SPECULATION: settings.speculate,
        Feature.ONE_ADAPTER: models.adapter,
        Feature.ROW_ADAPTERS: models.row_adapters,
        Feature.FP8: settings.fp8,
        Feature.INT8: settings.int8,
        Feature.FP8_CACHE: settings.kv_cache_dtype == "fp8",
        Feature.TENSOR_PARALLEL: settings.tensor_parallel > 1,
        Feature.EXPERT_PARALLEL: settings.enable_expert_parallel,
        Feature.NEW_WEIGHTS: settings.takes_new_weights,
    }
    return [feature for feature in is_wanted if is_wanted[feature]]


def wanted_options(settings: WorkerSettings, models: Models) -> dict[str, Support]:
    """Return the rows of the options that are given."""
    names = given_options(*settings.groups)
    if settings.data_parallel == 1:  # Every engine runs one copy.
        names.remove("data_parallel")
    if models.inc_weights:
        names.append("inc_weights")
    rows = {name: OPTIONS.get(name) or OPTIONS.get(name.removeprefix("no_")) for name in names}
    return {name: support for name, support in rows.items() if support}
