"""One Intel Gaudi card. Every call to `habana_frameworks` is here. None of them has run on a card."""

import importlib.util
import inspect
import logging
from importlib.metadata import version
from typing import Any

import torch

from warmbatch_worker.cache import Cache, cache_key
from warmbatch_worker.devices.base import Device
from warmbatch_worker.devices.hpu_environment import Environment
from warmbatch_worker.engines.padded.gaudi import GaudiGenerator
from warmbatch_worker.engines.padded.gaudi_repairs import keep_cache_type, patch_transformers
from warmbatch_worker.engines.padded.generator import Generator
from warmbatch_worker.errors import Refused, StoreError, first_line
from warmbatch_worker.scratch import fresh_folder
from warmbatch_worker.settings import Decoding, WorkerSettings
from warmbatch_worker.worker import Memory

log = logging.getLogger(__name__)

_SEED = 27  # Rows have streams of their own; this one is for whatever else draws.
_EXTRA = 'install warmbatch with its extra: pip install ".[gaudi]"'
_COMPILED_PARTS = {"gpt_neox": "gpt_neox", **dict.fromkeys(("bloom", "gpt2", "gpt_bigcode", "mpt"), "transformer")}
_MOST_GRAPHS = 4096  # Past its limit, which is 8 by default, dynamo silently stops compiling.


def has_card() -> bool:
    try:
        import habana_frameworks.torch.hpu as hthpu
    except Exception as error:  # It asserts that torch is the release it was built for.
        raise Refused(
            f"Cannot load habana_frameworks ({first_line(error)}); install the torch of Intel's image."
        ) from error
    return bool(hthpu.is_available())


class Hpu(Device):
    name = "hpu"
    prompt_budget = 32768
    cache_share = 0.5  # Each graph keeps memory of its own.
    compiles_shapes = True

    def __init__(self, settings: WorkerSettings, environment: Environment) -> None:
        import habana_frameworks.torch.core as htcore
        import habana_frameworks.torch.hpu as hthpu

        self._htcore, self._hthpu = htcore, hthpu
        self._settings, self._mode, self._recipes = settings, environment.mode, environment.recipes
        self._unsaved_recipes: tuple[Cache, str] | None = None
        self._check_versions()
        if settings.threads:
            torch.set_num_threads(settings.threads)
        self.kind = hthpu.get_device_name()
        self.description = f"{self.kind}, {self._mode} mode"

    def choose_dtype(self, asked: str, checkpoint: torch.dtype | None) -> torch.dtype:
        if asked == "float16":
            raise Refused("optimum-habana does not generate in float16; use --dtype bfloat16.")
        if asked == "float32" and self._settings.gaudi.attn_softmax_bf16:
            raise Refused("--attn-softmax-bf16 needs --dtype bfloat16; leave one out.")
        return torch.float32 if asked == "float32" else torch.bfloat16

    def memory(self) -> Memory:
        stats = self._hthpu.memory_stats()
        return Memory(stats["InUse"], stats["MaxInUse"], stats["Limit"] - stats["InUse"], stats["Limit"])

    def prepare_libraries(self, *, fp8: bool) -> None:
        from optimum.habana.utils import set_seed

        patch_transformers()
        if fp8:  # Before any tensor is on the card. Releases differ in its name.
            names = ("hpu_inference_set_env", "hpu_set_inference_env", "hpu_set_env")
            next(getattr(self._htcore, name) for name in names if hasattr(self._htcore, name))()
        set_seed(_SEED)

    def restore_recipes(self, cache: Cache, facts: object) -> None:
        if self._recipes is None:
            return
        self._recipes.mkdir(parents=True, exist_ok=True)
        versions = [version(name) for name in ("habana-torch-plugin", "torch", "optimum-habana", "warmbatch")]
        own = self._settings
        shaping = (
            own.max_model_len,
            own.max_num_seqs,
            own.max_num_batched_tokens,
            own.kv_cache_memory_bytes,
            own.decoding,
            own.gaudi,
        )
        key = cache_key(
            "recipes", facts=facts, shaping=shaping, versions=versions, card=self.kind, cards=1, mode=self._mode
        )
        try:
            if cache.restore(key, self._recipes):
                log.info("Restored the compiled recipes from the store.")
            else:
                self._unsaved_recipes = cache, key
        except StoreError as error:
            log.warning(f"Compiling everything afresh: {error}")

    def generator(self, model: Any, pad: int, decoding: Decoding, assistant: Any = None) -> Generator:
        return GaudiGenerator(model, pad, decoding, assistant, self._settings.gaudi, self._mode)

    def accelerate(self, generator: Generator, *, fp8: bool) -> None:
        assert isinstance(generator, GaudiGenerator)
        if fp8:
            keep_cache_type(generator.model)
        if self._mode == "graphs" and generator.is_padded:  # Else every length would keep a graph of its own.
            self._hthpu.wrap_in_hpu_graph(generator.model)
            generator.has_graphs = True
        elif self._mode == "compile":
            torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = _MOST_GRAPHS
            model, options = generator.model, {"keep_input_mutations": True}
            named = _COMPILED_PARTS.get(model.config.model_type, "model")
            parts = ["encoder", "decoder"] if model.config.is_encoder_decoder else [named, model.base_model_prefix]
            for name in [
                name for name in dict.fromkeys(parts) if isinstance(model._modules.get(name), torch.nn.Module)
            ]:
                part = getattr(model, name)
                part.compile(backend="hpu_backend", dynamic=False if generator.is_padded else None, options=options)

    def settle_constants(self, model: Any, *, fp8: bool) -> None:
        if self._settings.gaudi.const_serialization:
            # Its files are named by number and trusted unchecked, so no other process may have had the folder.
            enable = self._hthpu.enable_const_section_serialization
            arguments = str(fresh_folder(self._settings.scratch_dir)), True, False  # Cleared, and not compressed.
            enable(*arguments[: len(inspect.signature(enable).parameters)])
        if fp8:
            self._htcore.hpu_initialize(model, mark_only_scales_as_const=True)

    def end_warm_up(self) -> int | None:
        from habana_frameworks.torch.hpu.metrics import metric_global

        self._hthpu.synchronize()
        if self._unsaved_recipes and self._recipes:
            cache, key = self._unsaved_recipes
            try:
                cache.save(key, self._recipes)
            except StoreError as error:
                log.warning(f"The next worker will have to compile too: {error}")
        return int(dict(metric_global("graph_compilation").stats())["TotalNumber"])

    def _check_versions(self) -> None:
        if not (importlib.util.find_spec("optimum") and importlib.util.find_spec("optimum.habana")):
            raise Refused(f"Gaudi needs optimum-habana; {_EXTRA}")
        # It replaces parts of one release of transformers with copies of its own.
        for package, wanted in (("optimum-habana", "1.21."), ("transformers", "4.55.")):
            if not version(package).startswith(wanted):
                raise Refused(f"Gaudi needs {package} {wanted}x, and this is {version(package)}; {_EXTRA}")
