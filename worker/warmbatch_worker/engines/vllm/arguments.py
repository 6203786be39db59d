"""Turns our settings into vLLM's command line, followed by the operator's own arguments."""

import json
import re
from pathlib import Path
from typing import Any

from warmbatch_worker.checkpoints.source import Models, adapter_config
from warmbatch_worker.config.settings import SPECULATIVE_TOKENS, WorkerSettings
from warmbatch_worker.errors import Refused

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The only values that vLLM takes for --max-lora-rank.
_CACHE_MODULE = "model.layers.0.self_attn.attn.impl.k_cache"
# With another value, our tokenizer, our pin or our log-probabilities would not be vLLM's.
_ALWAYS_OURS = {
    *("--model", "--revision", "--tokenizer", "--tokenizer-revision", "--skip-tokenizer-init", "--trust-remote-code"),
    *("--dtype", "--max-model-len", "--max-num-seqs", "--logprobs-mode", "--runner", "--config"),
}


def command_line(settings: WorkerSettings, models: Models, device: str) -> list[str]:
    """Return vLLM's arguments. A flag whose value is None, zero or false is left out."""
    main = models.main
    ours: dict[str, object] = {
        "--model": _place(main.folder, main.name),
        "--trust-remote-code": main.trust_remote_code,
        "--dtype": settings.dtype,
        "--max-model-len": settings.max_model_len,
        "--max-num-seqs": settings.max_num_seqs,
        "--max-num-batched-tokens": settings.max_num_batched_tokens,
        "--kv-cache-memory-bytes": settings.kv_cache_memory_bytes,
        "--gpu-memory-utilization": settings.gpu_memory_utilization,
        "--enable-expert-parallel": settings.enable_expert_parallel,
        "--enable-lora": bool(models.row_adapters),
    }
    if settings.kv_cache_dtype == "fp8":
        ours["--kv-cache-dtype"] = "fp8_inc" if device == "hpu" else "fp8"
    if settings.fp8:
        ours["--quantization"] = "inc"
    if settings.tensor_parallel > 1:
        ours["--tensor-parallel-size"] = settings.tensor_parallel
    if settings.speculate:
        ours["--speculative-config"] = json.dumps(_speculation(settings, models))
    given = {flag: value for flag, value in ours.items() if value}
    theirs = {word.partition("=")[0].partition(".")[0].replace("_", "-") for word in settings.vllm_args}
    if twice := min(theirs & (given.keys() | _ALWAYS_OURS), default=None):
        raise Refused(f"--vllm-args has {twice}, which warmbatch sets from its own flags; remove it.")
    defaults = {
        "--generation-config": "vllm",  # A row says all that it wants.
        "--disable-log-stats": True,
        "--max-loras": len(models.row_adapters),
        "--max-lora-rank": _largest_rank(models) if models.row_adapters else None,
        # On a CPU, a seeded row crashes vLLM when its prompt is cut into chunks, and all our rows have seeds.
        "--no-enable-chunked-prefill": device == "cpu",
    }
    if settings.fp8 and _quantizes_cache(settings.fp8.config):  # Its layers write FP8, so the cache must hold FP8.
        defaults["--kv-cache-dtype"] = "fp8_inc"
    words = (flag if value is True else f"{flag}={value}" for flag, value in (defaults | given).items() if value)
    return [*words, *settings.vllm_args]


def _quantizes_cache(config: dict[str, Any]) -> bool:
    """Return whether Neural Compressor, with this configuration, converts the modules that write the KV cache."""
    allowed = config.get("allowlist") or {}
    try:
        is_allowed = not any(allowed.values()) or _lists_cache(allowed)
        is_blocked = _lists_cache(config.get("blocklist") or {})
    except (AttributeError, TypeError, re.error) as error:
        raise Refused(
            f"Cannot read the allowlist or blocklist in QUANT_CONFIG ({error}); give each a list of `types` and a "
            "list of `names`, which are regular expressions."
        ) from error
    return config.get("mode", "QUANTIZE") == "QUANTIZE" and is_allowed and not is_blocked


def _lists_cache(modules: dict[str, list[str]]) -> bool:
    is_named = any(re.search(pattern, _CACHE_MODULE) for pattern in modules.get("names", ()))
    return is_named or "VLLMKVCache" in modules.get("types", ())


def _place(folder: Path | None, name: str) -> str:
    return str(folder.absolute()) if folder else name


def _speculation(settings: WorkerSettings, models: Models) -> dict[str, object]:
    count = {"num_speculative_tokens": settings.num_speculative_tokens or SPECULATIVE_TOKENS}
    if draft := models.draft:
        return {"method": "draft_model", "model": _place(draft.folder, draft.name), **count}
    return {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 8, **count}


def _largest_rank(models: Models) -> int:
    rank = max(int(adapter_config(source).get("r") or 0) for _, source in models.row_adapters)
    return next((most for most in _LORA_RANKS if most >= rank), rank)
