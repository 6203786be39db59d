"""Samples the next token from the logits, for every engine but vLLM.

Scores are taken first, then the row's logits are processed, and then a device's kernel samples from them. A field of
`Sampling` takes effect in `process_logits`, unless it is also a field of `SamplingArgs`, which the kernels read.
"""

from collections import Counter
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import torch
import xxhash

from warmbatch_worker.engines.base import Score, Sequence
from warmbatch_worker.request import Sampling
from warmbatch_worker.result import Failure

_GREEDY_BELOW = 1e-5  # A smaller temperature would overflow float32.
_LARGEST_LOGIT = 1e30
_NO_TOKEN_LEFT = Failure(
    "no_token_allowed",
    "`allowed_token_ids`, `bad_words`, `min_tokens` and any constraint together rule out every token; loosen one.",
    "allowed_token_ids",
)


class SamplingArgs(NamedTuple):
    """What a kernel needs to sample one token. A temperature of 0 takes the likeliest token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # The random number, in [0, 1).


GREEDY = SamplingArgs()
RANDOM = SamplingArgs(temperature=1.0)
RANDOM_SORTED = SamplingArgs(temperature=1.0, top_p=0.5)  # The kind that takes the most time and memory.

# Returns a token for each row of logits, or -1 where all are ruled out. It may overwrite the logits.
SampleTokens = Callable[[torch.Tensor, list[SamplingArgs]], list[int]]

# The fields of `Sampling` that `process_logits` applies, and the values at which they do nothing.
_logit_fields = attrgetter(*(name for name in Sampling.__struct_fields__ if name not in SamplingArgs._fields))
_NEUTRAL_LOGIT_FIELDS = _logit_fields(Sampling())


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _GREEDY_BELOW


def has_logit_processing(sequence: Sequence) -> bool:
    """Return whether `process_logits` may change the sequence's logits."""
    params = sequence.params
    if _logit_fields(params.sampling) != _NEUTRAL_LOGIT_FIELDS:
        return True
    if params.banned_sequences or len(sequence.tokens) < params.min_tokens:
        return True
    return sequence.grammar_state is not None and sequence.grammar_state.is_masking


def needs_logits(sequence: Sequence) -> bool:
    """Return whether the sequence's logits are needed for more than to sample from them as they are."""
    return sequence.params.logprobs is not None or has_logit_processing(sequence)


def is_plain_greedy(sequence: Sequence) -> bool:
    """Return whether the sequence's next token is simply the likeliest."""
    return is_greedy(sequence.params.sampling) and not needs_logits(sequence)


def sample_next(sample_tokens: SampleTokens, logits: torch.Tensor, sequences: list[Sequence]) -> None:
    """Append one token to each sequence, from its row of `logits`."""
    scored = [row for row, sequence in enumerate(sequences) if sequence.params.logprobs is not None]
    logprobs = logits[scored].log_softmax(-1)
    for row, sequence in enumerate(sequences):
        process_logits(logits, row, sequence)
    tokens = sample_tokens(logits, list(map(sampling_args, sequences)))
    counts = [sequences[row].params.logprobs or 0 for row in scored]
    scores = dict(zip(scored, _scores(logprobs, [max(0, tokens[row]) for row in scored], counts), strict=True))
    append_tokens(sequences, tokens, scores)


def append_tokens(sequences: list[Sequence], tokens: list[int], scores: dict[int, Score] | None = None) -> None:
    """Append a token to each sequence. A sequence whose token is -1 fails, since all were ruled out."""
    for row, (sequence, token) in enumerate(zip(sequences, tokens, strict=True)):
        if token < 0 and sequence.params.max_tokens:
            sequence.failure = _NO_TOKEN_LEFT
        else:
            sequence.append(token, scores.get(row) if scores else None)


def score_prompts(logits: torch.Tensor, sequences: list[Sequence]) -> None:
    """Score one more prompt token per row of `logits`. A sequence is named once for each of its rows."""
    seen: Counter[Sequence] = Counter()
    tokens = []
    for sequence in sequences:
        tokens.append(sequence.prompt[sequence.next_to_score + seen[sequence]])
        seen[sequence] += 1
    scores = _scores(logits.log_softmax(-1), tokens, [sequence.prompt_logprobs or 0 for sequence in sequences])
    for sequence, score in zip(sequences, scores, strict=True):
        sequence.prompt_scores.append(score)


def _scores(logprobs: torch.Tensor, tokens: list[int], counts: list[int]) -> list[Score]:
    if not tokens:
        return []
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logprobs.device)[:, None])
    ranks = (logprobs > chosen).sum(-1) + 1
    # `topk` breaks ties differently for each k, so a row's k must be its own and not its neighbours'.
    alternatives: dict[int, list[tuple[int, float]]] = {}
    for count in set(counts):
        rows = [row for row, wanted in enumerate(counts) if wanted == count]
        values, ids = (logprobs if len(rows) == len(counts) else logprobs[rows]).topk(min(count, logprobs.shape[1]))
        for row, row_ids, row_values in zip(rows, ids.tolist(), values.tolist(), strict=True):
            alternatives[row] = list(zip(row_ids, row_values, strict=True))
    pairs = zip(chosen[:, 0].tolist(), ranks.tolist(), strict=True)
    return [Score(logprob, rank, alternatives[row]) for row, (logprob, rank) in enumerate(pairs)]


def sampling_args(sequence: Sequence, ahead: int = 0) -> SamplingArgs:
    """Return the arguments for the sequence's next token, or for the one that many positions later."""
    sampling = sequence.params.sampling
    if is_greedy(sampling):
        return GREEDY
    # A hash of seed and position has no state to lose in a preemption or a resume.
    bits = xxhash.xxh3_64_intdigest((len(sequence.tokens) + ahead).to_bytes(8, "little"), seed=sequence.seed)
    return SamplingArgs(
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        uniform=(bits >> 11) / 2**53,
    )


def process_logits(logits: torch.Tensor, row: int, sequence: Sequence) -> None:
    """Apply the sequence's bias, penalties, banned tokens and grammar to its row of `logits`, in place."""
    sampling = sequence.params.sampling
    if sampling.logit_bias:
        logits[row, list(sampling.logit_bias)] += logits.new_tensor(list(sampling.logit_bias.values()))
    if sampling.repetition_penalty != 1:
        seen = torch.tensor(list({*sequence.own_prompt, *sequence.tokens}), device=logits.device)
        values = logits[row, seen]
        penalty = min(max(sampling.repetition_penalty, 1 / _LARGEST_LOGIT), _LARGEST_LOGIT)
        logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty)
    if (sampling.frequency_penalty or sampling.presence_penalty) and sequence.tokens:
        counts = Counter(sequence.tokens)
        penalties = [sampling.presence_penalty + sampling.frequency_penalty * count for count in counts.values()]
        logits[row, list(counts)] -= logits.new_tensor(penalties)
    if sampling.allowed_token_ids is not None:
        allowed = logits[row, sampling.allowed_token_ids]
        logits[row] = -torch.inf
        logits[row, sampling.allowed_token_ids] = allowed
    if banned := _banned_tokens(sequence):
        logits[row, banned] = -torch.inf
    if sequence.grammar_state and sequence.grammar_state.is_masking:
        logits[row].masked_fill_(torch.from_numpy(~sequence.grammar_state.token_mask()).to(logits.device), -torch.inf)


def _banned_tokens(sequence: Sequence) -> list[int]:
    params = sequence.params
    tokens = sequence.tokens
    banned = list(params.end_tokens) if len(tokens) < params.min_tokens else []
    for *lead, last in params.banned_sequences:
        if not lead or tokens[-len(lead) :] == lead:
            banned.append(last)
    return banned
