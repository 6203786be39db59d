"""The start-up sequence: from a model's name to a warm worker, timed phase by phase."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from warmbatch_worker.engines.base import probe
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.source import ModelSource
from warmbatch_worker.settings import WorkerSettings
from warmbatch_worker.text.codec import ModelFacts, TextCodec
from warmbatch_worker.worker import Profile, Worker

if TYPE_CHECKING:
    from warmbatch_worker.devices.base import Device

log = logging.getLogger(__name__)

_GIB = 2**30
_WORKING_MEMORY = 1.1  # A model needs this many times its weights.


def start_worker(source: ModelSource, settings: WorkerSettings) -> Worker:
    """Call it on the thread that will serve."""
    phases: dict[str, float] = {}

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        phases[name] = round(time.perf_counter() - started, 3)

    with phase("libraries"):
        from warmbatch_worker.engines.planned.backend import BLOCK_SIZE
        from warmbatch_worker.engines.planned.engine import PlannedEngine
        from warmbatch_worker.engines.planned.stock import check_architecture
        from warmbatch_worker.loading import model as loading

        loading.quieten()
        device = _open_device(settings)

    with phase("checks"):
        config = loading.load_config(source)
        check_architecture(config)
        context = loading.context_length(config, settings.max_model_len)
        dtype = device.choose_dtype(settings.dtype, loading.checkpoint_dtype(config))
        dtype_name = str(dtype).removeprefix("torch.")
        _check_fit(source, loading.count_parameters(source, config) * dtype.itemsize, dtype_name, device)

    with phase("tokenizer"):
        tokenizer = loading.load_tokenizer(source)

    with phase("weights"):
        model = loading.load_weights(source, config, dtype)
        end_tokens = loading.end_tokens(model, tokenizer)
        backend = device.planned_backend(model, context)
        del model

    with phase("cache"):
        useful = (settings.max_num_seqs + 1) * (context // BLOCK_SIZE + 2)
        backend.allocate(_cache_blocks(settings, device, backend.block_bytes, useful))
        engine = PlannedEngine(backend, settings.max_num_seqs, settings.max_num_batched_tokens or device.token_budget)
        capacity = engine.scheduler.longest_sequence
        if capacity < context:
            log.warning(f"The KV cache holds {capacity:,} tokens, so no row can fill the context of {context:,}.")

    with phase("warm_up"):
        probe(engine, tokens=min(2, context - 1))  # Runs every kernel, so that all are compiled before the first row.

    codec = TextCodec(tokenizer, ModelFacts(context, min(context, capacity), config.vocab_size, end_tokens))
    profile = Profile(source.name, source.version, "planned", dtype_name, device.description, phases)
    return Worker(engine, codec, profile, device.memory)


def _open_device(settings: WorkerSettings) -> "Device":
    import torch

    if settings.device == "cuda" or (settings.device == "auto" and torch.cuda.is_available()):
        from warmbatch_worker.devices.cuda import Cuda

        return Cuda(settings.threads)
    from warmbatch_worker.devices.cpu import Cpu

    return Cpu(settings.threads)


def _check_fit(source: ModelSource, weight_bytes: int, dtype: str, device: "Device") -> None:
    needed, free = weight_bytes * _WORKING_MEMORY, device.memory().free
    if needed > free:
        remedy = (
            "--dtype bfloat16" if dtype == "float32" and needed / 2 <= free else "a smaller model or a larger machine"
        )
        raise Refused(
            f"{source.name} needs about {needed / _GIB:,.1f} GiB of memory in {dtype}, and the {device.name} has "
            f"{free / _GIB:,.1f} GiB free; use {remedy}."
        )


def _cache_blocks(settings: WorkerSettings, device: "Device", block_bytes: int, useful: int) -> int:
    free = device.memory().free
    size = settings.kv_cache_memory_bytes or int(free * device.cache_share)
    if size > free:
        raise Refused(f"--kv-cache-memory-bytes is {size:,}, but only {free:,} bytes are free; lower it.")
    if size < 2 * block_bytes:
        raise Refused(
            f"The KV cache would have {size:,} bytes and needs at least {2 * block_bytes:,}; free some memory or "
            "raise --kv-cache-memory-bytes."
        )
    return min(size // block_bytes, useful)
