"""Faults to plant in the planned engine, at the place where it hands a step to the model."""

from functools import partial
from unittest import mock

import torch

from warmbatch_worker.engines.planned import windows
from warmbatch_worker.engines.planned.hf_model import HfModel


def _is_decode(tokens):
    return len(tokens) <= 8


def stale_cache(tokens, positions, attend):
    """A prompt's attention is right, but other keys and values stay in the cache."""

    def faulty(layer, query, key, value, params):
        out = attend(layer, query, key, value, params).clone()
        if not _is_decode(tokens):
            attend(layer, query, key.flip(0), value.roll(len(tokens) // 2, 0), params)
        return out

    return tokens, positions, faulty


def lost_write(tokens, positions, attend):
    """A decoded token attends to itself, and then its key and value are lost."""

    def faulty(layer, query, key, value, params):
        out = attend(layer, query, key, value, params).clone()
        if _is_decode(tokens):
            attend(layer, query, torch.zeros_like(key), torch.zeros_like(value), params)
        return out

    return tokens, positions, faulty


def wrong_position(tokens, positions, attend):
    """Decoded tokens are one position too far."""
    return tokens, positions + _is_decode(tokens), attend


def wrong_mask():
    """Return a patch under which a new back end lets a token see only the last 128."""
    return mock.patch.object(windows, "_declared", lambda _config, name: 128 if name == "sliding_window" else None)


def wrong_after_shared_prefix(tokens, positions, attend):
    """The token that follows a long shared prefix is put at position 0."""
    if _is_decode(tokens):
        return tokens, positions, attend
    positions = positions.clone()
    for at in (positions.diff(prepend=positions[:1] - 2) != 1).nonzero()[:, 0].tolist():
        if positions[at] >= 128:
            positions[at] = 0
    return tokens, positions, attend


def not_a_number(tokens, positions, attend):
    return tokens, positions, lambda *given: attend(*given) * (torch.nan if len(tokens) > 100 else 1)


def stale_input():
    """Return a fault in which each decode step reads the tokens of the first one of its size, as a graph might."""
    recorded = {}

    def fault(tokens, positions, attend):
        return recorded.setdefault(len(tokens), tokens) if _is_decode(tokens) else tokens, positions, attend

    return fault


def faulty_forward(fault, forward=HfModel.forward):
    """Return a replacement for `HfModel.forward` that has the fault."""

    def run(model, tokens, positions, adapters, attention_of, images=None):
        tokens, positions, attend = fault(tokens, positions, lambda layer, *given: attention_of(layer)(*given))
        return forward(model, tokens, positions, adapters, lambda layer: partial(attend, layer), images)

    return run
