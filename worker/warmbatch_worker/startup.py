"""The start-up sequence: from a model's name to a warm worker, timed phase by phase.

Most imports are late, because on Gaudi the environment must be set before torch is loaded.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from warmbatch_worker.cache import Cache, digest_of
from warmbatch_worker.conflicts import check_settings
from warmbatch_worker.devices.choose import open_device
from warmbatch_worker.engines.base import Engine, probe
from warmbatch_worker.errors import Refused, WarmbatchError, first_line
from warmbatch_worker.loading.source import ModelSource
from warmbatch_worker.settings import Decoding, WorkerSettings
from warmbatch_worker.text.codec import ModelFacts, TextCodec
from warmbatch_worker.worker import Profile, Worker

if TYPE_CHECKING:
    import torch

    from warmbatch_worker.devices.base import Device
    from warmbatch_worker.engines.padded.engine import PaddedEngine
    from warmbatch_worker.engines.padded.generator import Generator

log = logging.getLogger(__name__)

_COMPILED_CONTEXT = 4096  # Each doubling adds shapes, and time to every start.


class _Phases(dict[str, float]):
    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self[name] = round(self.get(name, 0.0) + time.perf_counter() - started, 3)


@dataclass(frozen=True)
class _Start:
    source: ModelSource
    settings: WorkerSettings
    device: "Device"
    dtype: "torch.dtype"
    context: int
    tokenizer: Any
    original_fits: bool
    phase: _Phases


def start_worker(
    source: ModelSource, settings: WorkerSettings, cache: Cache, assistant: ModelSource | None = None
) -> Worker:
    """Call it on the thread that will serve."""
    phase = _Phases()
    check_settings(settings)

    with phase("libraries"):
        device = open_device(settings)
        from warmbatch_worker.engines.choose import choose_engine
        from warmbatch_worker.loading import fit
        from warmbatch_worker.loading import model as loading

        loading.quieten()

    with phase("checks"):
        config = loading.load_config(source)
        engine_name = choose_engine(settings, device.name, config, loading.runs_own_code(source, config))
        context = loading.context_length(config, settings.max_model_len)
        if device.compiles_shapes and not settings.max_model_len and context > _COMPILED_CONTEXT:
            log.info(f"Compiling for a context of {_COMPILED_CONTEXT:,} tokens; --max-model-len allows more.")
            context = _COMPILED_CONTEXT
        dtype = device.choose_dtype(settings.dtype, loading.checkpoint_dtype(config))
        original_fits = fit.check_fit(source, loading.count_parameters(source, config), dtype, device, settings)

    with phase("libraries"):
        device.prepare_libraries(fp8=bool(settings.fp8))

    with phase("tokenizer"):
        tokenizer = loading.load_tokenizer(source)

    start = _Start(source, settings, device, dtype, context, tokenizer, original_fits, phase)
    with _explained(source):
        engine, facts, findings = _planned(start) if engine_name == "planned" else _padded(start, cache, assistant)
    dtype_name = str(dtype).removeprefix("torch.")
    profile = Profile(source.name, source.version, engine_name, dtype_name, device.description, dict(phase), **findings)
    return Worker(engine, TextCodec(tokenizer, facts), profile, device.memory)


@contextmanager
def _explained(source: ModelSource) -> Iterator[None]:
    """`generate()` and the models behind it can fail in more ways than can be checked for."""
    try:
        yield
    except (WarmbatchError, OSError, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise Refused(
            f"{source.name} does not run with these settings ({cause}); try fewer options, or another model."
        ) from error


def _planned(start: _Start) -> tuple[Engine, ModelFacts, dict[str, Any]]:
    settings, device, context, phase = start.settings, start.device, start.context, start.phase

    with phase("weights"):
        from warmbatch_worker.engines.planned.backend import BLOCK_SIZE
        from warmbatch_worker.engines.planned.engine import PlannedEngine
        from warmbatch_worker.loading import fit
        from warmbatch_worker.loading import model as loading

        model = loading.load_weights(start.source, start.dtype)
        end_tokens = loading.end_tokens(model, start.tokenizer, model.generation_config)
        vocabulary = model.config.vocab_size
        backend = device.planned_backend(model, context)
        del model

    with phase("cache"):
        useful = (settings.max_num_seqs + 1) * (context // BLOCK_SIZE + 2)
        backend.allocate(min(useful, fit.cache_bytes(settings, device, 2 * backend.block_bytes) // backend.block_bytes))
        engine = PlannedEngine(backend, settings.max_num_seqs, settings.max_num_batched_tokens or device.token_budget)
        capacity = engine.scheduler.longest_sequence
        if capacity < context:
            log.warning(f"The KV cache holds {capacity:,} tokens, so no row can fill the context of {context:,}.")

    with phase("warm_up"):
        probe(engine, tokens=min(2, context - 1))  # Runs every kernel, so that all are compiled before the first row.

    return engine, ModelFacts(context, min(context, capacity), vocabulary, end_tokens), {}


def _padded(start: _Start, cache: Cache, assistant: ModelSource | None) -> tuple[Engine, ModelFacts, dict[str, Any]]:
    from warmbatch_worker.engines.padded.setup import padded_engine
    from warmbatch_worker.loading import model as loading
    from warmbatch_worker.loading.quantizer import Quantizer

    source, settings, device, phase = start.source, start.settings, start.device, start.phase
    tokenizer, decoding = start.tokenizer, settings.decoding
    greedy = Decoding(decoding.max_input_tokens, decoding.max_new_tokens, decoding.use_kv_cache)
    quantizer, agreement = None, None

    def engine_for(generator: "Generator") -> tuple["PaddedEngine", ModelFacts]:
        end_tokens = loading.end_tokens(generator.model, tokenizer, generator.own_config)
        return padded_engine(generator, tokenizer, start.context, end_tokens, device, settings)

    def original_engine(model: Any, on_device: bool) -> tuple[Engine, TextCodec]:
        generator = device.generator(model, loading.pad_token(model, tokenizer), greedy)
        engine, facts = engine_for(generator if on_device else generator.on_host())
        return engine, TextCodec(tokenizer, facts)

    if settings.fp8:
        with phase("calibration"):
            quantizer = Quantizer(settings, device, start.dtype, source.version, tokenizer, start.context)

    with phase("recipes"):
        device.restore_recipes(cache, [source.version, str(start.dtype), quantizer and quantizer.key])

    if quantizer:
        with phase("calibration"):
            load = partial(loading.load_weights, source, start.dtype)
            quantizer.find_or_measure(cache, load, original_engine, start.original_fits)

    with phase("weights"):
        model = loading.load_weights(source, start.dtype)
        helper = assistant and loading.load_assistant(assistant, start.dtype, model, tokenizer)
        generator = device.generator(model, loading.pad_token(model, tokenizer), decoding, helper)
    if quantizer:
        with phase("fp8"):
            quantizer.convert(model)
    with phase("weights"):
        for each in filter(None, (model, helper)):
            device.place(each)

    with phase("graphs"):
        device.accelerate(generator, fp8=bool(quantizer))

    with phase("constants"):
        device.settle_constants(model, fp8=bool(quantizer))

    engine, facts = engine_for(generator)  # Sized while the device holds nothing but the model.
    if quantizer:
        with phase("agreement"):  # First, so that a model that is refused does not take a whole warm-up to say so.
            agreement = quantizer.check(engine_for(generator.decoding_by(greedy))[0])

    with phase("warm_up"):
        if device.compiles_shapes:
            engine.warm_up(whole_answers=bool(settings.gaudi.bucket_size))
        probe(engine, tokens=1)
        graphs = device.end_warm_up()

    given = decoding.given() | ({"--assistant-model": assistant.version} if assistant else {})
    options = [f"fp8 {quantizer.key[-8:]}"] if quantizer else []
    variant = ", ".join(options + [f"decoding {digest_of(given)[:8]}"] * bool(given))
    return engine, facts, {"variant": variant, "agreement": agreement, "graphs": graphs}
