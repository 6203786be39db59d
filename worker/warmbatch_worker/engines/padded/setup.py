"""Sizes a padded engine from the model, the device and the settings."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import Decoding
from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.padded.engine import PaddedEngine
from warmbatch_worker.engines.padded.generator import Generator
from warmbatch_worker.engines.padded.shapes import Bounds
from warmbatch_worker.engines.row_checks import check_row
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.fit import cache_bytes
from warmbatch_worker.loading.model import position_limit
from warmbatch_worker.text.codec import ModelFacts

_UNRESUMABLE_ANSWER = 1024
_BYTES_PER_SCORE = 10  # In bfloat16, and twice in float32 around the softmax.


def padded_engine(
    generator: Generator, tokenizer: Any, end_tokens: frozenset[int], device: Device, plan: ResolvedConfig
) -> tuple[PaddedEngine, ModelFacts]:
    settings, context = plan.settings, plan.context - generator.prefix_length
    decoding, config, is_seq2seq = generator.decoding, generator.model.config, generator.is_encoder_decoder
    is_resumable = not (decoding.is_search or is_seq2seq)
    facts = padded_facts(config, decoding, context, end_tokens, plan.virtual_tokens)
    prompt, answer = facts.longest_prompt, facts.longest_answer
    lanes = max(decoding.num_beams, decoding.contrastive_top_k or 1)
    limit = None if is_seq2seq else position_limit(config)
    is_static = device.compiles_shapes and generator.is_padded
    # A cache that grows is held twice while it does.
    token_bytes = _bytes_per_token(generator.model) * lanes * (1 if is_static else 2) // plan.ranks
    # Where every shape is compiled at the start, even the longest must fit.
    memory = cache_bytes(settings, device, token_bytes * (context if is_static else 1), device.memory(), None)
    score_bytes = _BYTES_PER_SCORE * getattr(config, "num_attention_heads", 1) * lanes // plan.ranks
    holds_scores = is_static and not settings.gaudi.use_flash_attention
    bounds = Bounds(
        longest_prompt=min(context - 1, prompt + answer - 1) if is_resumable else prompt,
        longest_answer=answer,
        # A growing bucket may overshoot its answer.
        positions=limit and max(limit - generator.prefix_length - (settings.gaudi.bucket_size or 0), context),
        is_resumable=is_resumable,
        most_rows=max(1, settings.max_num_seqs // lanes),
        prompt_budget=(settings.max_num_batched_tokens or device.prompt_budget) // lanes,
        cache_tokens=memory // token_bytes,
        row_divisors=(1, 4, 16) if device.compiles_shapes else tuple(2**power for power in range(16)),
        keeps_caches=is_static,
        scores=(device.memory().free - memory) // score_bytes if holds_scores else sys.maxsize,
    )
    forced = [tokenizer.encode(" " + word.strip(), add_special_tokens=False) for word in decoding.force_words]
    check = partial(check_row, "padded", device.name, replace(settings, decoding=decoding))
    return PaddedEngine(generator, bounds, device.draw(), forced, check), facts


def padded_facts(
    config: Any, decoding: Decoding, context: int, ends: frozenset[int], virtual_tokens: int
) -> ModelFacts:
    is_seq2seq = config.is_encoder_decoder
    is_resumable = not (decoding.is_search or is_seq2seq)
    for flag, asked in (
        ("--max-input-tokens", decoding.max_input_tokens),
        ("--max-new-tokens", decoding.max_new_tokens),
    ):
        if asked and asked > context - (not is_seq2seq):
            raise Refused(f"{flag} is {asked:,}, but the context holds {context:,} tokens; lower it.")
    prompt = decoding.max_input_tokens or context - (not is_seq2seq)
    answer = decoding.max_new_tokens or (
        context - 1 if is_resumable else max(1, min(_UNRESUMABLE_ANSWER, context // 2))
    )
    whole = prompt + answer if is_seq2seq else context
    own_limits = prompt, answer, not is_seq2seq, decoding.bad_words
    return ModelFacts(whole, whole, config.vocab_size, ends, *own_limits, virtual_tokens)


def _bytes_per_token(model: Any) -> int:
    """An upper estimate, since each family has its own names."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = head_size * (getattr(config, "num_key_value_heads", None) or heads)
    return int(2 * config.num_hidden_layers * width * model.get_input_embeddings().weight.element_size())
