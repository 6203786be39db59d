"""Which workers answer alike. Everything here starts from the options that are declared with `changes_answers`.

The same facts are stored in three forms, none of which may change, because stored jobs are found by them:
`run_digest` finds a local job again, and `pinned_settings` and the variant hold a job's workers to its pin.
A new option gets into the first two by its declaration alone.
"""

import re
from typing import Any

from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import WorkerSettings, changed_options
from warmbatch_worker.options import declared_options, flag_name
from warmbatch_worker.startup_cache import digest_of

# The model and the device may decide these, so a pin holds what they came to, and not what was asked for.
_PINNED_AS_RESOLVED = frozenset({"dtype", "engine", "max_model_len"})
_FP8_PART = re.compile(r"^fp8 \w+")
_CALIBRATED_CACHE = "cache fp8 calibrated"
_NAMES_IN_RUN_DIGEST = {"--kv-cache-dtype": "cache", "--vllm-args": "vllm", "--load-format": "format"}


def run_digest(settings: WorkerSettings, models: Models) -> str:
    """Return a digest of the options that change answers and of the models beside the main one, or "" for none."""
    facts = {_NAMES_IN_RUN_DIGEST.get(flag, flag): value for flag, value in _answer_options(*settings.groups).items()}
    if settings.fp8:
        facts["fp8"] = settings.fp8.config, settings.fp8.prompts
        if settings.tensor_parallel > 1:  # Each rank measures its own part of the model.
            facts["ranks"] = settings.tensor_parallel, settings.parallel_strategy or "deepspeed"
    if settings.int8:
        facts["int8"] = True
    if settings.engine in ("padded", "vllm") or (settings.engine == "planned" and settings.fp8):
        facts["engine"] = settings.engine
    sources = {"assistant": models.assistant, "adapter": models.adapter, "inc_weights": models.inc_weights}
    sources |= {f"adapter {name}": source for name, source in models.row_adapters}
    facts |= {role: source.version for role, source in sources.items() if source}
    return digest_of(facts) if facts else ""


def pinned_settings(settings: WorkerSettings, models: Models) -> str:
    """Return the options that change answers as flags, for a pin and for messages. Words appear only as digests."""
    options = _answer_options(*settings.groups)
    options.pop("--assistant-model", None)  # The variant names its weights, whatever they are called.
    if models.main.trust_remote_code:
        options["--trust-remote-code"] = True
    return " ".join(_with_value(flag, options[flag]) for flag in sorted(options))


def variant_of(resolved: ResolvedConfig, fp8_key: str | None = None, *, has_cache_scales: bool = False) -> str:
    """Return a short name for a worker's form of its model: the FP8 calibration, the adapter and the like."""
    models = resolved.models
    decoding = _answer_options(resolved.settings.decoding)
    if models.assistant:
        decoding["--assistant-model"] = models.assistant.version
    parts = []
    if fp8_key:
        parts.append(f"fp8 {fp8_key[-8:]}")
    if resolved.settings.int8:
        parts.append("int8")
    if decoding:
        parts.append(f"decoding {digest_of(decoding)[:8]}")
    if models.adapter:
        parts.append(f"adapter {models.adapter.version[:8]}")
    if models.inc_weights:
        parts.append(f"4-bit {models.inc_weights.version[:8]}")
    elif resolved.is_four_bit:
        parts.append(f"4-bit {resolved.loader}")
    if resolved.quantization:
        parts.append(_checkpoint_form(resolved))
    if has_cache_scales:
        parts.append(_CALIBRATED_CACHE)
    elif resolved.settings.kv_cache_dtype == "fp8":
        parts.append("cache fp8")
    return ", ".join(parts)


def _checkpoint_form(resolved: ResolvedConfig) -> str:
    if not resolved.rounds_to_8_bits:
        return "checkpoint expanded"
    if resolved.keeps_int8:
        return "checkpoint in int8"
    form = "checkpoint in FP8" if resolved.keeps_fp8 else "checkpoint expanded with rounded inputs"
    ranks = resolved.attention_ranks  # Each finds a token's scale in its own share of the inputs.
    return f"{form} over {ranks} ranks" if ranks > 1 else form


def is_variant_for(variant: str, settings: WorkerSettings, models: Models) -> bool:
    """Return whether a worker with these options could have the variant, as far as is known before it starts."""
    parts = variant.split(", ")
    if parts[0].startswith("vLLM "):
        return variant == vllm_variant_of(settings, parts[0].removeprefix("vLLM "))
    adapters = [f"adapter {models.adapter.version[:8]}"] if models.adapter else []
    has_weights = not models.inc_weights or f"4-bit {models.inc_weights.version[:8]}" in parts
    has_adapter = [part for part in parts if part.startswith("adapter ")] == adapters
    return has_weights and has_adapter and quantize_of(variant) == settings.quantize


def quantize_of(variant: str) -> str | None:
    """Return the value of --quantize that a worker with the variant has."""
    if _FP8_PART.match(variant):
        return "fp8"
    return "int8" if "int8" in variant.split(", ") else None


def precision_of(dtype: str, variant: str) -> str:
    """Return a worker's dtype for people to read, with any --quantize: bfloat16+int8."""
    return "+".join(filter(None, [dtype, quantize_of(variant)]))


def without_calibration(variant: str) -> str:
    """Return a variant that does not tell one FP8 calibration from another, or whether it covers the KV cache."""
    return _FP8_PART.sub("fp8", variant).removesuffix(f", {_CALIBRATED_CACHE}")


def vllm_variant_of(settings: WorkerSettings, release: str) -> str:
    """Return the variant of a worker that runs that release of vLLM."""
    options = [settings.vllm_args, settings.kv_cache_dtype == "fp8", settings.fp8 and settings.fp8.config]
    if any(options):
        return f"vLLM {release}, options {digest_of(options)[:8]}"
    return f"vLLM {release}"


def _answer_options(*groups: Any) -> dict[str, Any]:
    """Return, by flag, the groups' options that change answers and differ from their defaults."""
    options = {}
    for group in groups:
        declared = declared_options(group.__class__)
        for name, value in changed_options(group).items():
            if declared[name].changes_answers and name not in _PINNED_AS_RESOLVED:
                options[flag_name(name, value)] = value
    return options


def _with_value(flag: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag
    if isinstance(value, tuple):
        return f"{flag}={digest_of(value)[:8]}"
    return f"{flag}={value}"
