"""Each engine's part in the start-up."""

import logging
from dataclasses import replace
from typing import Any, cast

import torch

from warmbatch_worker.config.resolved import Adaptation, ResolvedConfig
from warmbatch_worker.config.settings import SPECULATIVE_TOKENS, Decoding
from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.base import Engine, probe
from warmbatch_worker.engines.encoder.model_runner import EncoderReplica
from warmbatch_worker.engines.padded.engine import PaddedEngine
from warmbatch_worker.engines.padded.generator import Generator
from warmbatch_worker.engines.padded.setup import padded_engine
from warmbatch_worker.engines.planned.backend import BLOCK_SIZE, Backend
from warmbatch_worker.engines.planned.engine import PlannedEngine
from warmbatch_worker.engines.planned.sizing import working_bytes
from warmbatch_worker.engines.planned.speculation.draft_model import DraftModel
from warmbatch_worker.engines.planned.speculation.lookup import Lookup
from warmbatch_worker.engines.planned.speculation.speculator import Speculator
from warmbatch_worker.engines.planned.torch_backend.backend import PortableBackend
from warmbatch_worker.loading import model as loading
from warmbatch_worker.loading.fit import cache_bytes
from warmbatch_worker.loading.weight_swap import check_same_tensors
from warmbatch_worker.model_runner import ModelRunner
from warmbatch_worker.ranks.group import Ranks
from warmbatch_worker.ranks.mirrors import MirroredBackend, MirroredGenerator
from warmbatch_worker.text.codec import ModelFacts, TextCodec
from warmbatch_worker.worker import Codec

log = logging.getLogger(__name__)


def replica_for(plan: ResolvedConfig, device: Device, ranks: Ranks) -> ModelRunner:
    kinds = {"planned": PlannedReplica, "padded": PaddedReplica, "encoder": EncoderReplica}
    return kinds[plan.engine](plan, device, ranks)


class PlannedReplica(ModelRunner):
    _draft_backend: Backend | None = None
    _is_calibrating = False

    def engine(self) -> tuple[Engine, Codec]:
        settings, context = self.plan.settings, self.plan.context
        backend = self.backend if self.plan.ranks == 1 else MirroredBackend(self.backend, self.ranks)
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
        drafter = DraftModel(self._draft_backend, min(budget, context)) if self._draft_backend else Lookup()
        speculator = Speculator(drafter, settings.num_speculative_tokens or SPECULATIVE_TOKENS)
        engine = PlannedEngine(backend, settings.max_num_seqs, budget, speculator if settings.speculate else None)
        capacity = engine.scheduler.longest_sequence
        if capacity < context:
            log.warning(f"The KV cache holds {capacity:,} tokens, so no row can fill the context of {context:,}.")
        end_tokens = loading.end_tokens(self.model.config, self.tokenizer, self.model.generation_config)
        facts = ModelFacts(context, min(context, capacity), self.model.config.vocab_size, end_tokens)
        facts = replace(facts, virtual_tokens=self.plan.virtual_tokens, adapters=self.plan.models.adapter_names)
        return engine, TextCodec(self.tokenizer, facts)

    def warm_up(self, engine: Engine) -> None:
        assert isinstance(engine, PlannedEngine)
        engine.backend.warm_up()
        if self.plan.settings.fp8:
            engine.reset()  # Rows would share the agreement's prompts, which would hide tokens from the statistics.
        if engine.speculator:
            engine.speculator.warm_up(engine.backend, min(engine.scheduler.token_budget, self.plan.context))
        for adapter in range(1 + bool(self.plan.models.row_adapters)):  # Runs every kernel, so that all are compiled.
            probe(engine, tokens=min(2, self.plan.context - 1), adapter=adapter)

    def padded_share(self) -> float | None:
        return self.backend.padded_share

    def _adopt_original(self) -> None:
        self._is_calibrating = True
        if self.plan.original_fits:
            self.backend = self.device.planned_backend(self.model, self.plan, with_graphs=False)
        else:
            self.backend = PortableBackend(self.model, self.plan.context)

    def _let_go(self) -> None:
        self._is_calibrating = False
        self.backend.allocate(0)

    def _ready_to_exchange(self, fresh: Any) -> Any:
        return self.backend.ready_to_exchange(fresh)

    def _exchange(self, staged: Any) -> None:
        self.backend.exchange(staged)

    def _accelerate(self) -> None:
        if source := self.plan.models.draft:
            dtype = getattr(torch, self.plan.dtype)
            self.device.place(draft := loading.load_helper(source, "--speculate", dtype, self.model, self.tokenizer))
            plain = replace(self.plan, route="plain", adaptation=Adaptation())
            self._draft_backend = self.device.planned_backend(draft, plain, with_graphs=True)
        self.backend = self.device.planned_backend(self.model, self.plan, with_graphs=True)


class PaddedReplica(ModelRunner):
    def engine(self) -> tuple[Engine, Codec]:
        return self._engine(self.generator)

    def greedy_engine(self, engine: Engine) -> Engine:
        return self._engine(self.generator.decoding_by(self._greedy))[0]

    def warm_up(self, engine: Engine) -> None:
        assert isinstance(engine, PaddedEngine)
        if self.device.compiles_shapes:
            engine.warm_up(whole_answers=bool(self.plan.settings.gaudi.bucket_size))
        probe(engine, tokens=1)

    @property
    def _greedy(self) -> Decoding:
        decoding = self.plan.settings.decoding
        return Decoding(decoding.max_input_tokens, decoding.max_new_tokens, decoding.use_kv_cache)

    def _engine(self, generator: Generator) -> tuple[Engine, Codec]:
        end_tokens = loading.end_tokens(generator.model.config, self.tokenizer, generator.own_config)
        if self.plan.ranks > 1:
            generator = cast(Generator, MirroredGenerator(generator, self.ranks))
        engine, facts = padded_engine(generator, self.tokenizer, end_tokens, self.device, self.plan)
        return engine, TextCodec(self.tokenizer, facts)

    def _adopt_original(self) -> None:
        generator = self.device.generator(self.model, loading.pad_token(self.model, self.tokenizer), self._greedy)
        self.generator = generator if self.plan.original_fits else generator.on_host()

    def _let_go(self) -> None:
        del self.generator

    def _ready_to_exchange(self, fresh: Any) -> Any:
        self.device.pack_like_served(fresh, self.plan)
        check_same_tensors(self.generator.model, fresh)
        return fresh

    def _exchange(self, staged: Any) -> None:
        self.device.exchange(self.generator.model, staged)

    def _adopt(self) -> None:
        model, source = self.model, self.plan.models.assistant
        helper = source and loading.load_helper(
            source, "--assistant-model", getattr(torch, self.plan.dtype), model, self.tokenizer
        )
        pad, decoding = loading.pad_token(model, self.tokenizer), self.plan.settings.decoding
        self.generator = self.device.generator(model, pad, decoding, helper)

    def _accelerate(self) -> None:
        if self.generator.assistant is not None:
            self.device.place(self.generator.assistant)
        self.device.accelerate(self.generator, self.plan)
