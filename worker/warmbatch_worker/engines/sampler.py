"""From logits to the next token: scores first, then a row's own adjustments, then the draw."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
import xxhash

from warmbatch_worker.engines.base import Sample, Score
from warmbatch_worker.request import Sampling
from warmbatch_worker.result import Failure

_GREEDY_BELOW = 1e-5  # A smaller temperature would overflow float32.
_LARGEST_LOGIT = 1e30
_NO_TOKEN_LEFT = Failure(
    "no_token_allowed",
    "`allowed_token_ids`, `bad_words`, `min_tokens` and any constraint together rule out every token; loosen one.",
    "allowed_token_ids",
)


class Draw(NamedTuple):
    """One token to pick. A temperature of 0 takes the likeliest."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float  # The random number, in [0, 1).


GREEDY = Draw(0.0, 0, 1.0, 0.0, 0.0)

# A token for each row of logits, which it may overwrite; -1 where all are ruled out.
DrawTokens = Callable[[torch.Tensor, list[Draw]], list[int]]


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _GREEDY_BELOW


def is_adjusted(sample: Sample) -> bool:
    """Whether `adjust` may change its logits."""
    rules, sampling = sample.rules, sample.rules.sampling
    penalised = sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty
    limited = sampling.allowed_token_ids is not None or rules.banned_sequences or len(sample.tokens) < rules.min_tokens
    return bool(sampling.logit_bias or penalised or limited or (sample.guide and sample.guide.is_steering))


def needs_logits(sample: Sample) -> bool:
    """For more than to draw from them as they are."""
    return sample.rules.logprobs is not None or is_adjusted(sample)


def is_plain_greedy(sample: Sample) -> bool:
    """Whether its next token is simply the likeliest."""
    return is_greedy(sample.rules.sampling) and not needs_logits(sample)


def sample_next(draw: DrawTokens, logits: torch.Tensor, samples: list[Sample]) -> None:
    """Append one token to each sample, from its row of `logits`."""
    scored = [row for row, sample in enumerate(samples) if sample.rules.logprobs is not None]
    logprobs = logits[scored].log_softmax(-1)
    for row, sample in enumerate(samples):
        adjust(logits, row, sample)
    tokens = draw(logits, list(map(draw_of, samples)))
    counts = [samples[row].rules.logprobs or 0 for row in scored]
    scores = dict(zip(scored, _scores(logprobs, [max(0, tokens[row]) for row in scored], counts), strict=True))
    append_tokens(samples, tokens, scores)


def append_tokens(samples: list[Sample], tokens: list[int], scores: dict[int, Score] | None = None) -> None:
    for row, (sample, token) in enumerate(zip(samples, tokens, strict=True)):
        if token < 0 and sample.rules.max_tokens:
            sample.failure = _NO_TOKEN_LEFT
        else:
            sample.append(token, scores.get(row) if scores else None)


def score_prompts(logits: torch.Tensor, samples: list[Sample]) -> None:
    """Score one more prompt token per row of `logits`. A sample is named once for each of its rows."""
    seen: Counter[Sample] = Counter()
    tokens = []
    for sample in samples:
        tokens.append(sample.prompt[sample.next_to_score + seen[sample]])
        seen[sample] += 1
    scores = _scores(logits.log_softmax(-1), tokens, [sample.prompt_logprobs or 0 for sample in samples])
    for sample, score in zip(samples, scores, strict=True):
        sample.prompt_scores.append(score)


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


def draw_of(sample: Sample, ahead: int = 0) -> Draw:
    """For its next token, or one that many later."""
    sampling = sample.rules.sampling
    if is_greedy(sampling):
        return GREEDY
    # A hash of seed and position has no state to lose in a preemption or a resume.
    bits = xxhash.xxh3_64_intdigest((len(sample.tokens) + ahead).to_bytes(8, "little"), seed=sample.seed)
    return Draw(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, (bits >> 11) / 2**53)


def adjust(logits: torch.Tensor, row: int, sample: Sample) -> None:
    sampling = sample.rules.sampling
    if sampling.logit_bias:
        logits[row, list(sampling.logit_bias)] += logits.new_tensor(list(sampling.logit_bias.values()))
    if sampling.repetition_penalty != 1:
        seen = torch.tensor(list({*sample.own_prompt, *sample.tokens}), device=logits.device)
        values, penalty = logits[row, seen], min(max(sampling.repetition_penalty, 1 / _LARGEST_LOGIT), _LARGEST_LOGIT)
        logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty)
    if (sampling.frequency_penalty or sampling.presence_penalty) and sample.tokens:
        counts = Counter(sample.tokens)
        penalties = [sampling.presence_penalty + sampling.frequency_penalty * count for count in counts.values()]
        logits[row, list(counts)] -= logits.new_tensor(penalties)
    if sampling.allowed_token_ids is not None:
        allowed = logits[row, sampling.allowed_token_ids]
        logits[row] = -torch.inf
        logits[row, sampling.allowed_token_ids] = allowed
    if banned := _banned_tokens(sample):
        logits[row, banned] = -torch.inf
    if sample.guide and sample.guide.is_steering:
        logits[row].masked_fill_(torch.from_numpy(~sample.guide.allowed()).to(logits.device), -torch.inf)


def _banned_tokens(sample: Sample) -> list[int]:
    rules, tokens = sample.rules, sample.tokens
    banned = list(rules.end_tokens) if len(tokens) < rules.min_tokens else []
    for *lead, last in rules.banned_sequences:
        if not lead or tokens[-len(lead) :] == lead:
            banned.append(last)
    return banned
