"""The model runner of the planned engine."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from warmbatch_worker.checkpoints import model as loading
from warmbatch_worker.config.resolved import Adaptation
from warmbatch_worker.config.settings import SPECULATIVE_TOKENS
from warmbatch_worker.engines.base import Engine, dummy_run
from warmbatch_worker.engines.planned.backend import DeviceBackend, ModelBackend
from warmbatch_worker.engines.planned.engine import PlannedEngine
from warmbatch_worker.engines.planned.range_meter import RangeMeter
from warmbatch_worker.engines.planned.speculation.draft_model import DraftModel
from warmbatch_worker.engines.planned.speculation.ngram import NgramDrafter
from warmbatch_worker.engines.planned.speculation.speculator import Speculator
from warmbatch_worker.engines.planned.torch_backend.backend import TorchBackend
from warmbatch_worker.loading.quantization import attention_ranges
from warmbatch_worker.ranks.mirrors import MirroredBackend
from warmbatch_worker.runners.base import GenerativeModelRunner, on_every_rank
from warmbatch_worker.runners.cache_size import count_blocks, takes_share
from warmbatch_worker.runners.step_memory import estimated_working_bytes, working_bytes
from warmbatch_worker.text.base import Processor
from warmbatch_worker.text.processor import ModelFacts, TextProcessor

log = logging.getLogger(__name__)


class PlannedModelRunner(GenerativeModelRunner):
    backend: DeviceBackend  # The other ranks find it by this name.
    _draft_backend: ModelBackend | None = None
    _is_calibrating = False

    def create_engine(self) -> tuple[Engine, Processor]:
        settings = self.resolved.settings
        context = self.resolved.context
        token_budget = self.device.step_tokens(settings)
        backend = self.backend if self.resolved.ranks == 1 else MirroredBackend(self.backend, self.ranks)
        self._allocate_cache(backend, token_budget)
        engine = PlannedEngine(
            backend, settings.max_num_seqs, token_budget, self._speculator(token_budget), self.image_encoder
        )
        capacity = engine.scheduler.longest_sequence
        if capacity < context:
            log.warning(f"The KV cache holds {capacity:,} tokens, so no row can fill the context of {context:,}.")
        facts = ModelFacts(
            context=context,
            open_ended_context=min(context, capacity),
            vocabulary_size=self.model.config.vocab_size,
            end_tokens=loading.end_tokens(self.model.config, self.tokenizer, self.model.generation_config),
            virtual_tokens=self.resolved.virtual_tokens,
            adapters=self.resolved.models.adapter_names,
            images=self.vision.facts,
        )
        return engine, TextProcessor(self.tokenizer, facts)

    def warm_up(self, engine: Engine) -> None:
        assert isinstance(engine, PlannedEngine)
        engine.backend.warm_up()
        if self._draft_backend:
            self._draft_backend.warm_up()
        if self.resolved.settings.quantize:
            engine.reset()  # Rows would share the agreement's prompts, which would hide tokens from the statistics.
        if engine.speculator:
            engine.speculator.warm_up(engine.backend, min(engine.scheduler.token_budget, self.resolved.context))
        # These runs reach every kernel, so that all are compiled.
        tokens = min(2, self.resolved.context - 1)
        dummy_run(engine, tokens)
        if self.resolved.models.row_adapters:
            dummy_run(engine, tokens, adapter=1)

    def fall_back(self, engine: Engine) -> str | None:
        assert isinstance(engine, PlannedEngine)
        engine.reset()
        if self._draft_backend:
            self._draft_backend.fall_back()
        return engine.backend.fall_back()

    def padded_share(self) -> float | None:
        return self.backend.padded_share

    # The scales of an FP8 cache. They are measured with those of the weights, and loaded before `accelerate`.

    @on_every_rank
    def start_measuring_attention(self) -> None:
        self.model.attention_observer = RangeMeter()

    @on_every_rank
    def save_attention_ranges(self, folder: Path) -> None:
        path = attention_ranges.file_of(folder, self.device.rank)
        attention_ranges.write_ranges(path, self.model.attention_observer.ranges())

    @on_every_rank
    def load_attention_ranges(self, folder: Path) -> None:
        path = attention_ranges.file_of(folder, self.device.rank)
        self.model.attention_ranges = attention_ranges.read_ranges(path, self.model.config.num_hidden_layers)

    def _allocate_cache(self, backend: ModelBackend, token_budget: int) -> None:
        """Give the model and any draft model the same number of blocks."""
        resolved = self.resolved
        backends = [backend, self._draft_backend] if self._draft_backend else [backend]
        block_bytes = sum(each.block_bytes for each in backends)
        memory = self.device.memory()
        working = self._working_bytes(backend, token_budget)
        blocks = count_blocks(resolved, self.device, memory, backend.block_size, block_bytes, working)
        for each in backends:
            each.allocate(blocks)

    def _working_bytes(self, backend: ModelBackend, token_budget: int) -> int | None:
        """Return the memory that a step needs, if the cache's size depends on it."""
        # During a calibration, FP8 would measure the tokens of the profiling step.
        if self._is_calibrating or not takes_share(self.resolved, self.device):
            return None
        if self.device.compiles_shapes:  # A profiling step would compile shapes that no other step has.
            return estimated_working_bytes(self.model.config, self.resolved, self.device)
        return working_bytes(backend, self.device.memory, token_budget, self.resolved.context)

    def _speculator(self, token_budget: int) -> Speculator | None:
        settings = self.resolved.settings
        if not settings.speculate:
            return None
        tokens = settings.num_speculative_tokens or SPECULATIVE_TOKENS
        if self._draft_backend:
            return Speculator(DraftModel(self._draft_backend, min(token_budget, self.resolved.context)), tokens)
        return Speculator(NgramDrafter(), tokens)

    def _prepare_calibration(self) -> None:
        self._is_calibrating = True
        if self.resolved.original_fits:
            exact = replace(self.resolved, settings=replace(self.resolved.settings, kv_cache_dtype="auto", int8=None))
            self.backend = self.device.planned_backend(self.model, exact, with_graphs=False)
        else:
            self.backend = TorchBackend(self.model, self.resolved.context)

    def _release_calibration(self) -> None:
        self._is_calibrating = False
        self.backend.allocate(0)
        del self.backend

    def _prepare_swap(self, model: Any) -> Any:
        return self.backend.prepare_swap(model)

    def _swap_weights(self, staged: Any) -> None:
        self.backend.swap_weights(staged)

    def _accelerate(self) -> None:
        if source := self.resolved.models.draft:
            dtype = getattr(torch, self.resolved.dtype)
            draft = loading.load_draft_model(source, "--speculate", dtype, self.model, self.tokenizer)
            self.device.place(draft)
            plain = replace(self.resolved, loader="plain", adaptation=Adaptation())
            self._draft_backend = self.device.planned_backend(draft, plain, with_graphs=True)
        self.backend = self.device.planned_backend(self.model, self.resolved, with_graphs=True)
