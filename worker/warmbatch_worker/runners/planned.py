"""The planned engine's part in the start-up."""

import logging
from dataclasses import replace
from typing import Any

import torch

from warmbatch_worker.checkpoints import model as loading
from warmbatch_worker.config.resolved import Adaptation
from warmbatch_worker.config.settings import SPECULATIVE_TOKENS
from warmbatch_worker.engines.base import Engine, dummy_run
from warmbatch_worker.engines.planned.backend import BLOCK_SIZE, ModelBackend
from warmbatch_worker.engines.planned.engine import PlannedEngine
from warmbatch_worker.engines.planned.speculation.draft_model import DraftModel
from warmbatch_worker.engines.planned.speculation.ngram import NgramDrafter
from warmbatch_worker.engines.planned.speculation.speculator import Speculator
from warmbatch_worker.engines.planned.torch_backend.backend import TorchBackend
from warmbatch_worker.loading.fit import cache_bytes
from warmbatch_worker.ranks.mirrors import MirroredBackend
from warmbatch_worker.runners.base import ModelRunner
from warmbatch_worker.runners.step_memory import working_bytes
from warmbatch_worker.text.base import Processor
from warmbatch_worker.text.processor import ModelFacts, TextProcessor

log = logging.getLogger(__name__)


class PlannedModelRunner(ModelRunner):
    _draft_backend: ModelBackend | None = None
    _is_calibrating = False

    def engine(self) -> tuple[Engine, Processor]:
        settings, context = self.resolved.settings, self.resolved.context
        backend = self.backend if self.resolved.ranks == 1 else MirroredBackend(self.backend, self.ranks)
        useful = (settings.max_num_seqs + 1) * (context // BLOCK_SIZE + 2)
        backends, budget = [backend, *filter(None, [self._draft_backend])], self.device.step_tokens(settings)
        block_bytes = sum(each.block_bytes for each in backends)
        memory, working = self.device.memory(), None
        has_share = settings.gpu_memory_utilization or self.device.memory_share
        if has_share and not (settings.kv_cache_memory_bytes or self._is_calibrating):  # FP8 would measure its tokens.
            working = working_bytes(backend, self.device.memory, budget, context)
        blocks = min(useful, cache_bytes(settings, self.device, 2 * block_bytes, memory, working) // block_bytes)
        for each in backends:
            each.allocate(blocks)
        drafter = DraftModel(self._draft_backend, min(budget, context)) if self._draft_backend else NgramDrafter()
        speculator = Speculator(drafter, settings.num_speculative_tokens or SPECULATIVE_TOKENS)
        engine = PlannedEngine(backend, settings.max_num_seqs, budget, speculator if settings.speculate else None)
        capacity = engine.scheduler.longest_sequence
        if capacity < context:
            log.warning(f"The KV cache holds {capacity:,} tokens, so no row can fill the context of {context:,}.")
        end_tokens = loading.end_tokens(self.model.config, self.tokenizer, self.model.generation_config)
        facts = ModelFacts(context, min(context, capacity), self.model.config.vocab_size, end_tokens)
        facts = replace(facts, virtual_tokens=self.resolved.virtual_tokens, adapters=self.resolved.models.adapter_names)
        return engine, TextProcessor(self.tokenizer, facts)

    def warm_up(self, engine: Engine) -> None:
        assert isinstance(engine, PlannedEngine)
        engine.backend.warm_up()
        if self.resolved.settings.fp8:
            engine.reset()  # Rows would share the agreement's prompts, which would hide tokens from the statistics.
        if engine.speculator:
            engine.speculator.warm_up(engine.backend, min(engine.scheduler.token_budget, self.resolved.context))
        for adapter in range(
            1 + bool(self.resolved.models.row_adapters)
        ):  # Runs every kernel, so that all are compiled.
            dummy_run(engine, tokens=min(2, self.resolved.context - 1), adapter=adapter)

    def padded_share(self) -> float | None:
        return self.backend.padded_share

    def _adopt_original(self) -> None:
        self._is_calibrating = True
        if self.resolved.original_fits:
            self.backend = self.device.planned_backend(self.model, self.resolved, with_graphs=False)
        else:
            self.backend = TorchBackend(self.model, self.resolved.context)

    def _let_go(self) -> None:
        self._is_calibrating = False
        self.backend.allocate(0)

    def _prepare_swap(self, fresh: Any) -> Any:
        return self.backend.prepare_swap(fresh)

    def _swap_weights(self, staged: Any) -> None:
        self.backend.swap_weights(staged)

    def _accelerate(self) -> None:
        if source := self.resolved.models.draft:
            dtype = getattr(torch, self.resolved.dtype)
            self.device.place(draft := loading.load_helper(source, "--speculate", dtype, self.model, self.tokenizer))
            plain = replace(self.resolved, route="plain", adaptation=Adaptation())
            self._draft_backend = self.device.planned_backend(draft, plain, with_graphs=True)
        self.backend = self.device.planned_backend(self.model, self.resolved, with_graphs=True)
