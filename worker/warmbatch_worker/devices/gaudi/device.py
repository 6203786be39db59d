"""One Intel Gaudi card. None of the calls to `habana_frameworks` has run on a card."""

import importlib.util
import inspect
import logging
import os
import random
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy
import torch

from warmbatch_worker.architectures.table import architecture_of, planned_support
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import DecodingOptions, WorkerSettings
from warmbatch_worker.devices.base import Device
from warmbatch_worker.devices.gaudi.environment import HpuEnvironment
from warmbatch_worker.devices.gaudi.experts import fuse_experts
from warmbatch_worker.devices.gaudi.inference import enter_inference_mode, mark_scales_constant
from warmbatch_worker.devices.gaudi.kernels import GaudiFp8Kernels, GaudiKernels, compile_layer, fp8_support_of
from warmbatch_worker.devices.gaudi.recipes import RecipeCache, recipes_key
from warmbatch_worker.devices.moving import move_offloaded
from warmbatch_worker.engines.device_sampler.sampler import DeviceSampler
from warmbatch_worker.engines.fp8_linear import Fp8Support
from warmbatch_worker.engines.padded.gaudi import GaudiGenerator
from warmbatch_worker.engines.padded.gaudi_options import uses_slots
from warmbatch_worker.engines.padded.gaudi_repairs import keep_cache_type, patch_peft, patch_transformers
from warmbatch_worker.engines.padded.generator import HfGenerator
from warmbatch_worker.engines.padded.slots.model import SlotModel
from warmbatch_worker.engines.planned.backend import DeviceBackend
from warmbatch_worker.engines.planned.static.backend import GraphSupport
from warmbatch_worker.engines.sampler import Sampler
from warmbatch_worker.errors import Refused, first_line, install_extra
from warmbatch_worker.options import option_name, option_set_to
from warmbatch_worker.profile import DeviceMemory
from warmbatch_worker.scratch import fresh_folder
from warmbatch_worker.startup_cache import StartupCache

log = logging.getLogger(__name__)

_SEED = 27  # Rows have streams of their own; this one is for whatever else draws.

_MAX_GRAPHS = 4096  # Past its limit, which is 8 by default, dynamo silently stops compiling.


def has_card() -> bool:
    try:
        import habana_frameworks.torch.hpu as hthpu
    except Exception as error:  # It asserts that torch is the release it was built for.
        raise Refused(
            f"Cannot load habana_frameworks ({first_line(error)}); install the torch of Intel's image."
        ) from error
    return bool(hthpu.is_available())


def usable_cards() -> int:
    """Return how many cards this process's ranks may take. The driver may count cards that were not given to it."""
    import habana_frameworks.torch.hpu as hthpu

    if os.environ.get("HLS_MODULE_ID"):  # The operator, or the bridge under a launcher, has named this process's card.
        return 1
    count = int(hthpu.device_count())
    modules = os.environ.get("HABANA_VISIBLE_MODULES")
    return min(count, len(modules.split(","))) if modules else count


class Hpu(Device):
    name = "hpu"
    collectives = "hccl"
    prompt_budget = 32768
    token_budget = 2048
    cache_share = 0.5  # Each graph keeps memory of its own.
    memory_share = 0.9
    compiles_shapes = True

    def __init__(self, settings: WorkerSettings, rank: int, environment: HpuEnvironment) -> None:
        super().__init__(settings, rank)
        import habana_frameworks.torch.core as htcore
        import habana_frameworks.torch.hpu as hthpu

        self._htcore = htcore
        self._hthpu = hthpu
        self.mode = environment.mode
        self._recipes = environment.recipes
        if self._ranks > 1:
            self._check_count(hthpu.device_count())
            # It picks this rank's card, so it comes before any use of one. The import does so too, but rank 0 may
            # have made that import to count the cards, before it knew of other ranks.
            importlib.import_module("habana_frameworks.torch.distributed.hccl").initialize_distributed_hpu()
        self.kind = hthpu.get_device_name()
        self.description = f"{self.kind}, {self.mode} mode"

    @staticmethod
    def choose_dtype(requested: str, checkpoint: torch.dtype | None) -> torch.dtype:
        return torch.float32 if requested == "float32" else torch.bfloat16

    def memory(self) -> DeviceMemory:
        stats = self._hthpu.memory_stats()
        return DeviceMemory(
            in_use=stats["InUse"], peak=stats["MaxInUse"], free=stats["Limit"] - stats["InUse"], total=stats["Limit"]
        )

    def sampler(self) -> Sampler:
        return DeviceSampler(self._htcore.mark_step)

    def fp8_support(self) -> Fp8Support:
        return fp8_support_of(self.kind)

    def check_libraries(self, resolved: ResolvedConfig) -> None:
        if resolved.engine != "padded":
            return
        if not (importlib.util.find_spec("optimum") and importlib.util.find_spec("optimum.habana")):
            raise Refused(
                "On Gaudi the padded engine needs optimum-habana; "
                f"use {option_set_to('engine', 'planned')}, or {install_extra('gaudi')}"
            )
        # It replaces parts of one release of transformers with copies of its own.
        for package, wanted in (("optimum-habana", "1.21."), ("transformers", "4.55.")):
            if not version(package).startswith(wanted):
                raise Refused(
                    f"Gaudi needs {package} {wanted}x, and this is {version(package)}; {install_extra('gaudi')}"
                )

    def prepare_libraries(self, resolved: ResolvedConfig) -> None:
        if resolved.engine == "padded":
            patch_transformers()
            if resolved.adaptation.style in ("prefix", "layers"):
                patch_peft()
        if _is_quantized(resolved):
            enter_inference_mode(self._htcore)
        random.seed(_SEED)
        numpy.random.seed(_SEED)
        torch.default_generator.manual_seed(_SEED)
        self._hthpu.random.manual_seed_all(_SEED)

    def keep_recipes(self, cache: StartupCache, resolved: ResolvedConfig, variant: str) -> AbstractContextManager[None]:
        if self._recipes is None:
            return nullcontext()
        key = recipes_key(resolved, variant, card=self.kind, mode=self.mode)
        return RecipeCache(cache, key, self._recipes, fresh_folder(self._settings.scratch_dir)).kept()

    def generator(
        self, model: Any, resolved: ResolvedConfig, pad: int, decoding: DecodingOptions, assistant: Any = None
    ) -> HfGenerator:
        return GaudiGenerator(model, pad=pad, decoding=decoding, assistant=assistant, resolved=resolved, mode=self.mode)

    def place_offloaded(self, model: Any) -> None:
        move_offloaded(model, self.name)

    def slot_model(self, model: Any, resolved: ResolvedConfig) -> SlotModel | None:
        if not uses_slots(model.config, resolved):
            return None
        return SlotModel(model, resolved, is_lazy=self.mode in ("graphs", "lazy"), boundary=self._htcore.mark_step)

    def accelerate(self, generator: HfGenerator, resolved: ResolvedConfig) -> None:
        assert isinstance(generator, GaudiGenerator)
        if resolved.settings.fp8:
            keep_cache_type(generator.model)
        if self.mode == "graphs" and generator.is_padded:  # Else every length would keep a graph of its own.
            self._hthpu.wrap_in_hpu_graph(generator.model)
            generator.has_graphs = True
        elif self.mode == "compile":
            for module in _modules_to_compile(generator.model):
                _compile(module, is_static=generator.is_padded)

    def accelerate_slots(self, slots: SlotModel) -> None:
        if self.mode == "graphs":
            self._hthpu.wrap_in_hpu_graph(slots.decode_module, disable_tensor_cache=True)
            if self._settings.gaudi.limit_hpu_graphs is False:
                self._hthpu.wrap_in_hpu_graph(slots.prefill_module, disable_tensor_cache=True)
        elif self.mode == "compile":
            for layer in slots.layers:
                _compile(layer)

    def settle_constants(self, model: Any, resolved: ResolvedConfig) -> None:
        if self._settings.gaudi.const_serialization:
            # Its files are named by number and trusted unchecked, so no other process may have had the folder.
            enable = self._hthpu.enable_const_section_serialization
            arguments = str(fresh_folder(self._settings.scratch_dir)), True, False  # It is cleared, and not compressed.
            enable(*arguments[: len(inspect.signature(enable).parameters)])
        if _is_quantized(resolved):
            mark_scales_constant(self._htcore, model)

    def end_warm_up(self) -> int | None:
        self.synchronize()
        self.wait_for_ranks()
        return self.compilations()

    def compilations(self) -> int:
        return int(_metric("graph_compilation")["TotalNumber"])

    def cpu_fallbacks(self) -> Counter[str]:
        return Counter(dict(_metric("cpu_fallback")["FallbackOps"]))

    def synchronize(self) -> None:
        self._hthpu.synchronize()

    def end_graph(self) -> None:
        if self.mode in ("graphs", "lazy"):
            self._htcore.mark_step()

    def planned_backend(self, model: Any, resolved: ResolvedConfig, *, with_graphs: bool) -> DeviceBackend:
        if with_graphs:  # A calibration has none. It needs dense experts, whose layers Neural Compressor can measure.
            fuse_experts(model, self._htcore.mark_step if self.mode in ("graphs", "lazy") else None)
        return super().planned_backend(model, resolved, with_graphs=with_graphs)

    def encoder_graphs(self, stage: Any, resolved: ResolvedConfig) -> GraphSupport:
        return self._graphs(record=True)

    def _planned_graphs(self, config: Any, *, record: bool) -> GraphSupport:
        if self._settings.gaudi.use_flash_attention and planned_support(config).caps_attention_scores:
            raise Refused(
                f"The fused attention kernel has no soft caps, which {config.model_type} models need; leave out "
                f"{option_name('use_flash_attention')}."
            )
        is_compiled = record and self.mode == "compile"
        graphs = self._graphs(record=record and not is_compiled)
        fused = None if self._settings.gaudi.use_flash_attention is False else GaudiKernels(config)
        graphs = replace(graphs, fused=fused, fp8=GaudiFp8Kernels(self.kind))
        return replace(graphs, compile_layer=compile_layer) if is_compiled else graphs

    def _graphs(self, *, record: bool) -> GraphSupport:
        graphs = GraphSupport(boundary=self._htcore.mark_step)
        if record and self.mode == "graphs":  # A graph is recorded on one run, and replayed from the next.
            return replace(
                graphs, record=partial(self._hthpu.wrap_in_hpu_graph, disable_tensor_cache=True), warm_up_runs=3
            )
        return replace(graphs, record=_compile) if record and self.mode == "compile" else graphs


def _metric(name: str) -> dict[str, Any]:
    from habana_frameworks.torch.hpu.metrics import metric_global

    return dict(metric_global(name).stats())


def _modules_to_compile(model: Any) -> list[torch.nn.Module]:
    if model.config.is_encoder_decoder:
        names = ["encoder", "decoder"]
    else:
        names = [architecture_of(model.config).gaudi.compiled_module, model.base_model_prefix]
    modules = (model._modules.get(name) for name in dict.fromkeys(names))
    return [module for module in modules if isinstance(module, torch.nn.Module)]


def _compile(module: torch.nn.Module, *, is_static: bool = True) -> torch.nn.Module:
    torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = _MAX_GRAPHS
    module.compile(backend="hpu_backend", dynamic=False if is_static else None, options={"keep_input_mutations": True})
    return module


def _is_quantized(resolved: ResolvedConfig) -> bool:
    return bool(resolved.settings.fp8) or resolved.loader in ("inc", "inc-folder")
