"""What sampling means, for every engine but vLLM, and the sampler that works on the host.

Scores are taken first, then the row's logits are processed, and then a token is drawn from them. A field of `Sampling`
takes effect in `process_logits`, unless it is also a field of `SamplingArgs`, which the kernels read.
`device_sampler` does the same on a card.
"""

from collections import Counter
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple, Protocol

import torch
import xxhash

from warmbatch_worker.engines.base import Score, Sequence
from warmbatch_worker.errors import not_finite
from warmbatch_worker.request import Sampling
from warmbatch_worker.result import Failure

_GREEDY_BELOW = 1e-5  # A smaller temperature would overflow float32.
LARGEST_FACTOR = 1e30  # For a temperature or a penalty, which must stay finite in float32.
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

# Returns a token for each row of logits, or -1 where all are ruled out. It may overwrite the logits.
SampleTokens = Callable[[torch.Tensor, list[SamplingArgs]], list[int]]

# The fields of `Sampling` that `process_logits` applies, and the values at which they do nothing.
_logit_fields = attrgetter(*(name for name in Sampling.__struct_fields__ if name not in SamplingArgs._fields))
_NEUTRAL_LOGIT_FIELDS = _logit_fields(Sampling())


class Sampler(Protocol):
    """Turns `[rows, vocabulary]` logits into tokens and scores. It may overwrite the rows that it samples from.

    A row is padding if its sequence is None, or if the list ends before it. A NaN in any other row raises `NotFinite`.
    """

    def warm_up(self, logits: torch.Tensor) -> None:
        """Run all that a later call may run on logits of this shape and type."""

    def sample(self, logits: torch.Tensor, sequences: list[Sequence | None]) -> torch.Tensor:
        """Append a token to each sequence. Return a valid token id for every row, on the logits' device."""

    def draw(self, logits: torch.Tensor, row_args: list[SamplingArgs]) -> list[int]:
        """Return a token for each row from its logits as they are, or -1 where all are ruled out.

        `top_k`, `top_p` and `min_p` apply in that order, after the temperature, and keep tokens that tie at the edge.
        """

    def score_prompts(self, logits: torch.Tensor, sequences: list[Sequence]) -> None:
        """Score one more prompt token for each row. A sequence is named once for each of its rows."""

    def process(self, logits: torch.Tensor, sequences: list[Sequence | None]) -> torch.Tensor:
        """Return the logits with each sequence's bias, penalties and constraints, for a search that picks itself."""


class HostSampler:
    """A `Sampler` for logits in the host's memory, where it costs nothing to treat each row by itself."""

    def __init__(self, kernel: SampleTokens) -> None:
        self._kernel = kernel

    def warm_up(self, logits: torch.Tensor) -> None:
        self._kernel(logits[:1].clone(), [GREEDY])

    def sample(self, logits: torch.Tensor, sequences: list[Sequence | None]) -> torch.Tensor:
        active = by_row(sequences)
        ids = torch.zeros(len(logits), dtype=torch.int64)
        if active:
            own = _finite_rows(logits, list(active)).float()
            ids[list(active)] = torch.tensor(sample_next(self._kernel, own, list(active.values())))
        return ids.clamp(min=0)

    def draw(self, logits: torch.Tensor, row_args: list[SamplingArgs]) -> list[int]:
        return self._kernel(_finite_rows(logits, list(range(len(row_args)))), row_args)

    def score_prompts(self, logits: torch.Tensor, sequences: list[Sequence]) -> None:
        logprobs = _finite_rows(logits, list(range(len(sequences)))).float().log_softmax(-1)
        counts = [sequence.prompt_logprobs or 0 for sequence in sequences]
        for sequence, score in zip(sequences, _scores(logprobs, tokens_to_score(sequences), counts), strict=True):
            sequence.prompt_scores.append(score)

    def process(self, logits: torch.Tensor, sequences: list[Sequence | None]) -> torch.Tensor:
        active = by_row(sequences)
        _finite_rows(logits, list(active))
        if not any(map(has_logit_processing, active.values())):
            return logits
        processed = logits.to(torch.float32, copy=True)
        for row, sequence in active.items():
            process_logits(processed, row, sequence)
        return processed.to(logits.dtype)


def by_row(sequences: list[Sequence | None]) -> dict[int, Sequence]:
    return {row: sequence for row, sequence in enumerate(sequences) if sequence}


def _finite_rows(logits: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """Return those rows, without a copy if they are all. Raise `NotFinite` if one has a NaN or plus infinity."""
    own = logits if len(rows) == len(logits) else logits[rows]
    if not (own.amax(-1) < torch.inf).all():
        raise not_finite()
    return own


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


def sample_next(sample_tokens: SampleTokens, logits: torch.Tensor, sequences: list[Sequence]) -> list[int]:
    """Append one token to each sequence, from its row of `logits`, and return the tokens."""
    scored = [row for row, sequence in enumerate(sequences) if sequence.params.logprobs is not None]
    logprobs = logits[scored].log_softmax(-1)
    for row, sequence in enumerate(sequences):
        process_logits(logits, row, sequence)
    tokens = sample_tokens(logits, list(map(sampling_args, sequences)))
    counts = [sequences[row].params.logprobs or 0 for row in scored]
    scores = dict(zip(scored, _scores(logprobs, [max(0, tokens[row]) for row in scored], counts), strict=True))
    append_tokens(sequences, tokens, scores)
    return tokens


def append_tokens(sequences: list[Sequence], tokens: list[int], scores: dict[int, Score] | None = None) -> None:
    """Append a token to each sequence. A sequence whose token is -1 fails, since all were ruled out."""
    for row, (sequence, token) in enumerate(zip(sequences, tokens, strict=True)):
        if token < 0 and sequence.params.max_tokens:
            sequence.failure = _NO_TOKEN_LEFT
        else:
            sequence.append(token, scores.get(row) if scores else None)


def tokens_to_score(sequences: list[Sequence]) -> list[int]:
    """Return the next prompt token that needs a score. A sequence that is named again gets the one after."""
    seen: Counter[Sequence] = Counter()
    tokens = []
    for sequence in sequences:
        tokens.append(sequence.prompt[sequence.next_to_score + seen[sequence]])
        seen[sequence] += 1
    return tokens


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
        penalty = repetition_penalty(sampling)
        logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty)
    if (sampling.frequency_penalty or sampling.presence_penalty) and sequence.tokens:
        counts = Counter(sequence.tokens)
        penalties = [sampling.presence_penalty + sampling.frequency_penalty * count for count in counts.values()]
        logits[row, list(counts)] -= logits.new_tensor(penalties)
    if sampling.allowed_token_ids is not None:
        allowed = logits[row, sampling.allowed_token_ids]
        logits[row] = -torch.inf
        logits[row, sampling.allowed_token_ids] = allowed
    if banned := banned_tokens(sequence):
        logits[row, banned] = -torch.inf
    if sequence.grammar_state and sequence.grammar_state.is_masking:
        logits[row].masked_fill_(torch.from_numpy(~sequence.grammar_state.token_mask()).to(logits.device), -torch.inf)


def repetition_penalty(sampling: Sampling) -> float:
    return min(max(sampling.repetition_penalty, 1 / LARGEST_FACTOR), LARGEST_FACTOR)


def banned_tokens(sequence: Sequence) -> list[int]:
    """Return the tokens that `min_tokens` and `bad_words` rule out next."""
    params = sequence.params
    tokens = sequence.tokens
    banned = list(params.end_tokens) if len(tokens) < params.min_tokens else []
    for *lead, last in params.banned_sequences:
        if not lead or tokens[-len(lead) :] == lead:
            banned.append(last)
    return banned
