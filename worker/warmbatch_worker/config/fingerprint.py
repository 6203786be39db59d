"""Which settings change a worker's answers. `run` finds its job by them, and a job's pin holds workers to them.

A setting counts unless it is named here, so one that is added later is safe by default.
"""

from dataclasses import fields
from typing import Any

from warmbatch_worker.config.settings import WorkerSettings, flag_of
from warmbatch_worker.loading.source import Models
from warmbatch_worker.startup_cache import digest_of

# These decide where and how fast the work is done. A job may begin with one value and end with another.
HARMLESS = frozenset(
    {
        *("device", "threads", "scratch_dir", "task", "takes_new_weights"),
        *("max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes", "gpu_memory_utilization"),
        *("speculate", "num_speculative_tokens"),
        *("tensor_parallel", "parallel_strategy", "enable_expert_parallel", "data_parallel", "pipeline_parallel"),
        *("disk_offload", "offload_memory_bytes", "const_serialization", "verbose_workers"),
    }
)
# The model and the device may decide these, so a pin holds what they came to, and not what was asked for.
_RESOLVED = frozenset({"dtype", "engine", "max_model_len"})
_GROUPS = ("decoding", "gaudi", "loading")
# Stored jobs are found by a digest that has these names, so they cannot change.
_STORED_NAMES = {"--kv-cache-dtype": "cache", "--vllm-args": "vllm", "--load-format": "format", "--fp8": "fp8"}


def answer_settings(settings: WorkerSettings) -> dict[str, Any]:
    """Return, by flag, the settings that change answers and differ from their defaults."""
    chosen: dict[str, Any] = {}
    for group in (settings, *(getattr(settings, name) for name in _GROUPS)):
        for each in fields(group):
            value = getattr(group, each.name)
            if value != each.default and each.name not in {*HARMLESS, *_RESOLVED, *_GROUPS}:
                chosen[flag_of(each.name, value)] = value
    if settings.fp8:
        chosen["--fp8"] = settings.fp8.config, settings.fp8.prompts
        if settings.tensor_parallel > 1:  # Each rank measures its own part of the model.
            chosen["ranks"] = settings.tensor_parallel, settings.parallel_strategy or "deepspeed"
    return chosen


def pinned_settings(settings: WorkerSettings, models: Models) -> str:
    """Return those settings as text, for a pin and for messages. Words and prompts appear only as digests."""
    chosen = answer_settings(settings)
    for flag in ("--fp8", "ranks", "--assistant-model"):  # The pin's variant names the calibration and the weights.
        chosen.pop(flag, None)
    if models.main.trust_remote_code:
        chosen["--trust-remote-code"] = True
    return " ".join(_as_flag(flag, chosen[flag]) for flag in sorted(chosen))


def run_digest(settings: WorkerSettings, models: Models) -> str:
    """Return a digest of those settings and the models beside the main one, or "" if there are none."""
    chosen = {_STORED_NAMES.get(flag, flag): value for flag, value in answer_settings(settings).items()}
    if settings.engine in ("padded", "vllm") or (settings.engine == "planned" and settings.fp8):
        chosen["engine"] = settings.engine
    parts = {"assistant": models.assistant, "adapter": models.adapter, "inc_weights": models.inc_weights}
    parts |= {f"adapter {name}": source for name, source in models.row_adapters}
    chosen |= {part: source.version for part, source in parts.items() if source}
    return digest_of(chosen) if chosen else ""


def _as_flag(flag: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag
    return f"{flag}={digest_of(value)[:8] if isinstance(value, tuple) else value}"
