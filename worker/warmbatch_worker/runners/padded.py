"""The model runner of the padded engine. It sizes that engine from the model, the device and the settings."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from warmbatch_worker.checkpoints import model as loading
from warmbatch_worker.config.settings import DecodingOptions
from warmbatch_worker.engines.base import Engine, dummy_run
from warmbatch_worker.engines.padded.engine import PaddedEngine
from warmbatch_worker.engines.padded.footprint import Footprint
from warmbatch_worker.engines.padded.gaudi_repairs import has_fp8_cache
from warmbatch_worker.engines.padded.generator import HfGenerator
from warmbatch_worker.engines.padded.shapes import ShapeLimits
from warmbatch_worker.engines.padded.slots.engine import SlotEngine
from warmbatch_worker.engines.padded.slots.model import SlotModel
from warmbatch_worker.engines.row_checks import check_row
from warmbatch_worker.engines.weight_swap import check_same_tensors
from warmbatch_worker.ranks.mirrors import MirroredGenerator, MirroredSlots
from warmbatch_worker.runners import padded_sizing as sizing
from warmbatch_worker.runners.base import GenerativeModelRunner
from warmbatch_worker.text.base import Processor
from warmbatch_worker.text.processor import ModelFacts, TextProcessor


class PaddedModelRunner(GenerativeModelRunner):
    # The other ranks find these two by their names.
    generator: HfGenerator
    slots: SlotModel | None = None  # Where there is one, `generate()` is not called.

    _slot_engine: SlotEngine | None = None

    def create_engine(self) -> tuple[Engine, Processor]:
        generator = self.generator
        resolved = self.resolved
        config = generator.model.config
        ends = loading.end_tokens(config, self.tokenizer, generator.own_config)
        facts = padded_facts(config, generator.decoding, sizing.row_context(resolved), ends, resolved.virtual_tokens)
        facts = replace(facts, images=self.vision.facts)
        if self.slots:
            self._slot_engine = self._engine_in_slots(self.slots)
        return self._slot_engine or self._engine_for(generator), TextProcessor(self.tokenizer, facts)

    def greedy_engine(self, engine: Engine) -> Engine:
        return engine if self.slots else self._engine_for(self.generator.decoding_by(self._greedy))

    def warm_up(self, engine: Engine) -> None:
        if isinstance(engine, SlotEngine):
            engine.warm_up()
        elif self.device.compiles_shapes:
            assert isinstance(engine, PaddedEngine)
            engine.warm_up(whole_answers=bool(self.resolved.settings.gaudi.bucket_size))
        dummy_run(engine, tokens=1)

    def padded_share(self) -> float | None:
        return self._slot_engine.padded_share if self._slot_engine else None

    @property
    def _greedy(self) -> DecodingOptions:
        decoding = self.resolved.settings.decoding
        return DecodingOptions(
            max_input_tokens=decoding.max_input_tokens,
            max_new_tokens=decoding.max_new_tokens,
            use_kv_cache=decoding.use_kv_cache,
        )

    def _engine_in_slots(self, model: SlotModel) -> SlotEngine:
        resolved = self.resolved
        if resolved.ranks > 1:
            model = cast(SlotModel, MirroredSlots(model, self.ranks))
        return SlotEngine(
            model=model,
            shapes=sizing.slot_shapes(self.generator.model.config, resolved, self.device.memory(), self._footprint()),
            sampler=self.device.sampler(),
            packs_prompts=not resolved.settings.gaudi.flash_attention_causal_mask,
            check_row=partial(check_row, "padded", self.device.name, resolved.settings),
        )

    def _engine_for(self, generator: HfGenerator) -> PaddedEngine:
        decoding = generator.decoding
        limits = self._limits(generator)
        if self.resolved.ranks > 1:
            generator = cast(HfGenerator, MirroredGenerator(generator, self.ranks))
        forced = [self.tokenizer.encode(" " + word.strip(), add_special_tokens=False) for word in decoding.force_words]
        return PaddedEngine(
            generator=generator,
            limits=limits,
            sampler=self.device.sampler(),
            forced_words=forced,
            check_row=partial(
                check_row, "padded", self.device.name, replace(self.resolved.settings, decoding=decoding)
            ),
        )

    def _limits(self, generator: HfGenerator) -> ShapeLimits:
        config = generator.model.config
        decoding = generator.decoding
        device = self.device
        if device.compiles_shapes and generator.is_padded:
            return sizing.static_limits(config, self.resolved, decoding, device.memory(), self._footprint())
        return sizing.growing_limits(config, self.resolved, decoding, device, device.memory())

    def _footprint(self) -> Footprint:
        model = self.generator.model
        return sizing.footprint_of(model.config, self.resolved, has_fp8_cache(model))

    def _prepare_calibration(self) -> None:
        """Calibrate through `generate()`, which also runs on the host. Slots run no module that it leaves out."""
        pad = loading.pad_token(self.model, self.tokenizer)
        generator = self.device.generator(self.model, self.resolved, pad, self._greedy)
        self.generator = generator if self.resolved.original_fits else generator.on_host()

    def _release_calibration(self) -> None:
        del self.generator

    def _prepare_swap(self, model: Any) -> Any:
        self.device.pack_layers(model, self.resolved)
        check_same_tensors(self.generator.model, model)
        return model

    def _swap_weights(self, staged: Any) -> None:
        self.device.swap_weights(self.generator.model, staged)

    def _prepare_model(self, model: Any) -> Any:
        assistant = None
        if source := self.resolved.models.assistant:
            dtype = getattr(torch, self.resolved.dtype)
            assistant = loading.load_draft_model(source, "--assistant-model", dtype, model, self.tokenizer)
        pad = loading.pad_token(model, self.tokenizer)
        self.generator = self.device.generator(model, self.resolved, pad, self.resolved.settings.decoding, assistant)
        self.slots = self.device.slot_model(model, self.resolved)
        return model

    def _accelerate(self) -> None:
        if self.generator.assistant is not None:
            self.device.place(self.generator.assistant)
        if self.slots:
            self.device.accelerate_slots(self.slots)
        else:
            self.device.accelerate(self.generator, self.resolved)


def padded_facts(
    config: Any, decoding: DecodingOptions, context: int, ends: frozenset[int], virtual_tokens: int
) -> ModelFacts:
    """Return the padded engine's limits on a row. This needs no weights, so `plan` can use it too."""
    prompt, answer = sizing.longest_lengths(config, decoding, context)
    whole = prompt + answer if config.is_encoder_decoder else context
    return ModelFacts(
        context=whole,
        open_ended_context=whole,
        vocabulary_size=config.vocab_size,
        end_tokens=ends,
        longest_prompt=prompt,
        longest_answer=answer,
        continues_prompt=not config.is_encoder_decoder,
        bad_words=decoding.bad_words,
        virtual_tokens=virtual_tokens,
    )
