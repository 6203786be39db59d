"""Refuses settings that contradict each other, or the installed libraries, before anything is loaded."""

import importlib.util
from importlib.metadata import version

from warmbatch_worker.config.settings import WorkerSettings, flag_of
from warmbatch_worker.errors import Refused

_STATIC_ONLY = ("--static-shapes", "--bucket-size", "--reuse-cache")
_UNGROUPED = (
    *("parallel_strategy", "enable_expert_parallel", "num_speculative_tokens", "vllm_args"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes"),
)
_EXCLUDES = {
    "--num-beams": ("--penalty-alpha", "--assistant-model", "--bucket-size"),
    "--penalty-alpha": ("--assistant-model", "--no-use-kv-cache", "--trim-logits", *_STATIC_ONLY),
    "--force-words": ("--reuse-cache",),
    "--assistant-model": ("--no-use-kv-cache", "--trim-logits", *_STATIC_ONLY),
    "--no-static-shapes": ("--trim-logits", *_STATIC_ONLY),
    "--no-use-kv-cache": ("--bucket-internal", "--reuse-cache"),
    "--reduce-recompile": ("--bucket-internal",),
    "--gpu-memory-utilization": ("--kv-cache-memory-bytes",),
    "--enable-expert-parallel": ("--parallel-strategy",),
}


def check_settings(settings: WorkerSettings) -> None:
    decoding, gaudi = settings.decoding, settings.gaudi
    given = settings.given_shaping() | settings.loading.given()
    for name in _UNGROUPED:
        if value := getattr(settings, name):
            given[flag_of(name)] = value
    contrastive, beams = decoding.penalty_alpha > 0, decoding.num_beams > 1
    needs = {
        "--num-speculative-tokens": (settings.speculate, "--speculate"),
        "--parallel-strategy": (settings.tensor_parallel > 1, "--tensor-parallel of 2 or more"),
        "--enable-expert-parallel": (settings.tensor_parallel > 1, "--tensor-parallel of 2 or more"),
        "--vllm-args": (settings.engine == "vllm", "--engine vllm"),
        "--offload-memory-bytes": (settings.loading.disk_offload, "--disk-offload"),
        "--length-penalty": (beams, "--num-beams"),
        "--force-words": (beams, "--num-beams"),
        "--penalty-alpha": ((decoding.contrastive_top_k or 0) > 1, "--contrastive-top-k of 2 or more"),
        "--contrastive-top-k": (contrastive, "--penalty-alpha"),
        "--bucket-internal": (gaudi.bucket_size, "--bucket-size"),
        "--reduce-recompile": (gaudi.bucket_size, "--bucket-size"),
        "--reuse-cache": (
            gaudi.bucket_internal or not gaudi.bucket_size,
            "--bucket-internal when it has --bucket-size",
        ),
        "--flash-attention-recompute": (gaudi.use_flash_attention, "--use-flash-attention"),
        "--flash-attention-fast-softmax": (gaudi.use_flash_attention, "--use-flash-attention"),
        "--no-flash-attention-fast-softmax": (gaudi.use_flash_attention, "--use-flash-attention"),
        # The kernel drops the mask and knows only of padding on the left, so there must be none on the right.
        "--flash-attention-causal-mask": (
            gaudi.use_flash_attention and (gaudi.reuse_cache or gaudi.bucket_internal),
            "--use-flash-attention, and --reuse-cache or --bucket-internal",
        ),
    }
    for flag, (is_met, needed) in needs.items():
        if flag in given and not is_met:
            raise Refused(f"{flag} needs {needed}; add that, or leave it out.")
    for flag, others in _EXCLUDES.items():
        if flag in given and (other := next((other for other in others if other in given), None)):
            raise Refused(f"{flag} and {other} cannot be combined; leave one out.")
    if settings.fp8 and gaudi.reuse_cache and beams:  # The beams would be reordered in a cache that FP8 has replaced.
        raise Refused("In FP8, --num-beams and --reuse-cache cannot be combined; leave one out.")
    old_only = next((flag for flag in ("--penalty-alpha", "--force-words") if flag in given), None)
    if old_only and not version("transformers").startswith("4.55."):
        raise Refused(
            f"{old_only} needs transformers 4.55, and this is {version('transformers')}; install that version."
        )
    if settings.fp8:
        require("neural_compressor", "--quantize fp8", "fp8")


def require(package: str, user: str, extra: str) -> None:
    if not importlib.util.find_spec(package):
        raise Refused(f'{user} needs {package}; install warmbatch with its extra: pip install ".[{extra}]"')
