"""The sampler's arithmetic. No shape depends on a value, nothing waits for the device, and no input is changed.

Token ids and positions are float32 wherever they are not an index. That is exact up to 2**24, it lets them share a
transfer with other numbers, and Gaudi has few operations on int64.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

# A running sum is searched in blocks of this many weights. A `top_k` up to it needs one block, and so no full sort.
BLOCK = 128


def is_finite(logits: Tensor) -> Tensor:
    """Return 1 for each row with neither a NaN nor plus infinity, as `[rows, 1]`. A sum never loses a NaN."""
    return (logits.sum(-1, keepdim=True, dtype=torch.float32) < torch.inf).float()


def adjust(logits: Tensor, table: Tensor) -> Tensor:
    """Apply bias and penalties. `table` is `[4, rows, width]`: token, bias, repetition penalty and other penalties.

    No row may name a token twice. Unused entries name spare columns, of which `width` follow the vocabulary.
    """
    tokens, bias, repetition, subtracted = table.unbind()
    index = tokens.long()
    wide = pad(logits.float(), (0, table.shape[2]))
    values = wide.gather(1, index) + bias
    wide.scatter_(1, index, torch.where(values > 0, values / repetition, values * repetition) - subtracted)
    return wide[:, : logits.shape[1]].clone(memory_format=torch.contiguous_format)


def rule_out(logits: Tensor, allowed: Tensor, bit_values: Tensor) -> Tensor:
    """Give minus infinity to each token whose bit in `allowed` is 0. `bit_values` has the value of a byte's bits."""
    is_banned = ((allowed[..., None] & bit_values) == 0).flatten(1)
    return logits.float().masked_fill(is_banned[:, : logits.shape[1]], -torch.inf)


def likeliest(logits: Tensor) -> Tensor:
    """Return each row's likeliest token, or -1 where all are ruled out, as `[rows, 1]`."""
    largest, tokens = logits.max(-1, keepdim=True)
    return tokens.float().masked_fill(largest == -torch.inf, -1.0)


def scale(logits: Tensor, row_args: Tensor) -> Tensor:
    """Return the logits divided by their temperature, in float32. `row_args` has each row's `SamplingArgs`."""
    temperature = row_args[:, :1]
    return logits / temperature.masked_fill(temperature == 0, 1.0)


def draw(scaled: Tensor, row_args: Tensor, likeliest_tokens: Tensor, candidates: int) -> Tensor:
    """Return each row's token, or -1 where all are ruled out, as `[rows, 1]`.

    `candidates` is how many of the largest weights the rows' cuts need in order. A row gets the same token from any
    number that is enough for it, because each cut comes down to a floor, and the draw is in the order of the ids.
    """
    temperature, top_k, top_p, min_p, uniform = row_args.split(1, dim=1)
    weights = scaled.softmax(-1)
    if candidates:
        weights = weights.masked_fill(weights < _floor(weights, top_k, top_p, min_p, candidates), 0.0)
    blocks = _in_blocks(weights)
    sums = blocks.sum(-1)
    drawn = _search(blocks, sums, uniform * sums.sum(-1, keepdim=True))
    return torch.where((temperature > 0) & (likeliest_tokens >= 0), drawn, likeliest_tokens)


def token_ids(tokens: Tensor, vocabulary: int) -> Tensor:
    """Return the tokens as `[rows]` ids that can be looked up, also where a row has no token."""
    return tokens[:, 0].clamp(0, vocabulary - 1).long()


def score(logits: Tensor, ids: Tensor, counts: list[int]) -> Tensor:
    """Return each token's log-probability and rank, then for each count the likeliest ids and their values."""
    logprobs = logits.float().log_softmax(-1)
    chosen = logprobs.gather(1, ids[:, None])
    columns = [chosen, (logprobs > chosen).sum(-1, keepdim=True).float() + 1]
    for count in counts:
        values, alternatives = logprobs.topk(count)
        columns += [alternatives.float(), values]
    return torch.cat(columns, 1)


def _floor(weights: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, candidates: int) -> Tensor:
    """Return the smallest weight that each row's cuts keep, or 0 for a row that has none."""
    ordered = weights.topk(candidates).values
    kth = ordered.gather(1, (top_k - 1).clamp(0, candidates - 1).long()).masked_fill(top_k == 0, 0.0)
    # Tokens that tie with the k-th are kept, and need not be among the candidates.
    kept = weights.masked_fill(weights < kth, 0.0).sum(-1, keepdim=True)
    blocks = _in_blocks(ordered)
    edge = _search(blocks, blocks.sum(-1), top_p * kept)
    nucleus = ordered.gather(1, edge.clamp(max=candidates - 1).long()).masked_fill(top_p >= 1, 0.0)
    return kth.maximum(nucleus).maximum(min_p * ordered[:, :1])


def _in_blocks(weights: Tensor) -> Tensor:
    if missing := -weights.shape[1] % BLOCK:
        weights = pad(weights, (0, missing))
    return weights.view(len(weights), -1, BLOCK)


def _search(blocks: Tensor, sums: Tensor, target: Tensor) -> Tensor:
    """Return the position at which each row's running sum reaches `target`. Only one block of a row is read."""
    block = _first_to_reach(sums, target)
    before = sums.masked_fill(_positions(sums) >= block, 0.0).sum(-1, keepdim=True)
    first_blocks = torch.arange(len(blocks), dtype=torch.float32, device=blocks.device) * blocks.shape[1]
    weights = blocks.flatten(0, 1).index_select(0, (first_blocks + block[:, 0]).long())
    return block * BLOCK + _first_to_reach(weights, target - before)


def _first_to_reach(weights: Tensor, target: Tensor) -> Tensor:
    """Return the first position with a weight at which the running sum reaches `target`, or else the last such.

    A sum computed in parallel can dip, or rise at a weight of zero, so it cannot simply be searched.
    """
    positions = _positions(weights)
    has_weight = weights > 0
    last = (positions * has_weight).amax(-1, keepdim=True)
    return torch.where(has_weight & (weights.cumsum(-1) >= target), positions, last).amin(-1, keepdim=True)


def _positions(weights: Tensor) -> Tensor:
    return torch.arange(weights.shape[1], dtype=torch.float32, device=weights.device)
