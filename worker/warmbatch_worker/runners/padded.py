"""The model runner of the padded engine. It sizes that engine from the model, the device and the settings."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from warmbatch_worker.checkpoints import model as loading
from warmbatch_worker.checkpoints.model import position_limit
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import DecodingOptions
from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.base import Engine, dummy_run
from warmbatch_worker.engines.padded.engine import PaddedEngine
from warmbatch_worker.engines.padded.generator import HfGenerator
from warmbatch_worker.engines.padded.shapes import ShapeLimits
from warmbatch_worker.engines.row_checks import check_row
from warmbatch_worker.engines.weight_swap import check_same_tensors
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.fit import cache_bytes
from warmbatch_worker.ranks.mirrors import MirroredGenerator
from warmbatch_worker.runners.base import GenerativeModelRunner
from warmbatch_worker.text.base import Processor
from warmbatch_worker.text.processor import ModelFacts, TextProcessor

_UNRESUMABLE_ANSWER = 1024
_BYTES_PER_SCORE = 10  # In bfloat16, and twice in float32 around the softmax.


class PaddedModelRunner(GenerativeModelRunner):
    generator: HfGenerator  # The other ranks find it by this name.

    def create_engine(self) -> tuple[Engine, Processor]:
        return self._engine(self.generator)

    def greedy_engine(self, engine: Engine) -> Engine:
        return self._engine(self.generator.decoding_by(self._greedy))[0]

    def warm_up(self, engine: Engine) -> None:
        assert isinstance(engine, PaddedEngine)
        if self.device.compiles_shapes:
            engine.warm_up(whole_answers=bool(self.resolved.settings.gaudi.bucket_size))
        dummy_run(engine, tokens=1)

    @property
    def _greedy(self) -> DecodingOptions:
        decoding = self.resolved.settings.decoding
        return DecodingOptions(
            max_input_tokens=decoding.max_input_tokens,
            max_new_tokens=decoding.max_new_tokens,
            use_kv_cache=decoding.use_kv_cache,
        )

    def _engine(self, generator: HfGenerator) -> tuple[Engine, Processor]:
        end_tokens = loading.end_tokens(generator.model.config, self.tokenizer, generator.own_config)
        if self.resolved.ranks > 1:
            generator = cast(HfGenerator, MirroredGenerator(generator, self.ranks))
        engine, facts = padded_engine(generator, self.tokenizer, end_tokens, self.device, self.resolved)
        return engine, TextProcessor(self.tokenizer, facts)

    def _prepare_calibration(self) -> None:
        generator = self.device.generator(self.model, loading.pad_token(self.model, self.tokenizer), self._greedy)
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
        self.generator = self.device.generator(model, pad, self.resolved.settings.decoding, assistant)
        return model

    def _accelerate(self) -> None:
        if self.generator.assistant is not None:
            self.device.place(self.generator.assistant)
        self.device.accelerate(self.generator, self.resolved)


def padded_engine(
    generator: HfGenerator, tokenizer: Any, end_tokens: frozenset[int], device: Device, resolved: ResolvedConfig
) -> tuple[PaddedEngine, ModelFacts]:
    settings = resolved.settings
    context = resolved.context - generator.prefix_length
    decoding = generator.decoding
    config = generator.model.config
    is_seq2seq = generator.is_encoder_decoder
    is_resumable = not (decoding.is_search or is_seq2seq)
    facts = padded_facts(config, decoding, context, end_tokens, resolved.virtual_tokens)
    prompt = facts.longest_prompt
    answer = facts.longest_answer
    beams = max(decoding.num_beams, decoding.contrastive_top_k or 1)
    limit = None if is_seq2seq else position_limit(config)
    is_static = device.compiles_shapes and generator.is_padded
    # A cache that grows is held twice while it does.
    token_bytes = _bytes_per_token(generator.model) * beams * (1 if is_static else 2) // resolved.ranks
    # Where every shape is compiled at the start, even the longest must fit.
    memory = cache_bytes(settings, device, token_bytes * (context if is_static else 1), device.memory(), None)
    score_bytes = _BYTES_PER_SCORE * getattr(config, "num_attention_heads", 1) * beams // resolved.ranks
    holds_scores = is_static and not settings.gaudi.use_flash_attention
    limits = ShapeLimits(
        longest_prompt=min(context - 1, prompt + answer - 1) if is_resumable else prompt,
        longest_answer=answer,
        # A growing bucket may overshoot its answer.
        positions=limit and max(limit - generator.prefix_length - (settings.gaudi.bucket_size or 0), context),
        is_resumable=is_resumable,
        max_rows=max(1, settings.max_num_seqs // beams),
        prompt_budget=(settings.max_num_batched_tokens or device.prompt_budget) // beams,
        cache_tokens=memory // token_bytes,
        row_divisors=(1, 4, 16) if device.compiles_shapes else tuple(2**power for power in range(16)),
        keeps_caches=is_static,
        scores=(device.memory().free - memory) // score_bytes if holds_scores else sys.maxsize,
    )
    forced = [tokenizer.encode(" " + word.strip(), add_special_tokens=False) for word in decoding.force_words]
    engine = PaddedEngine(
        generator=generator,
        limits=limits,
        sample_tokens=device.token_sampler(),
        forced_words=forced,
        check_row=partial(check_row, "padded", device.name, replace(settings, decoding=decoding)),
    )
    return engine, facts


def padded_facts(
    config: Any, decoding: DecodingOptions, context: int, ends: frozenset[int], virtual_tokens: int
) -> ModelFacts:
    """Return the padded engine's limits on a row. This needs no weights, so `plan` can use it too."""
    is_seq2seq = config.is_encoder_decoder
    is_resumable = not (decoding.is_search or is_seq2seq)
    # A decoder-only model needs one position of the context for its answer.
    max_length = context if is_seq2seq else context - 1
    for flag, requested in (
        ("--max-input-tokens", decoding.max_input_tokens),
        ("--max-new-tokens", decoding.max_new_tokens),
    ):
        if requested and requested > max_length:
            raise Refused(f"{flag} is {requested:,}, but the context holds {context:,} tokens; lower it.")
    prompt = decoding.max_input_tokens or max_length
    answer = decoding.max_new_tokens or (
        context - 1 if is_resumable else max(1, min(_UNRESUMABLE_ANSWER, context // 2))
    )
    whole = prompt + answer if is_seq2seq else context
    return ModelFacts(
        context=whole,
        open_ended_context=whole,
        vocabulary_size=config.vocab_size,
        end_tokens=ends,
        longest_prompt=prompt,
        longest_answer=answer,
        continues_prompt=not is_seq2seq,
        bad_words=decoding.bad_words,
        virtual_tokens=virtual_tokens,
    )


def _bytes_per_token(model: Any) -> int:
    """Return an upper estimate of the KV cache's bytes for a token, since each family has its own names."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = head_size * (getattr(config, "num_key_value_heads", None) or heads)
    return int(2 * config.num_hidden_layers * width * model.get_input_embeddings().weight.element_size())
