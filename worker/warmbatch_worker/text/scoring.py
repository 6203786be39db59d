"""How likely a model finds given texts after a prompt: one continuation, or each of a row's choices."""

import math

from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.result import Answer, Success

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold.


def continuation_result(sequence: Sequence) -> Success:
    scores = sequence.prompt_scores
    answer = Answer([], log_likelihood=_log_likelihood(sequence), is_greedy=all(score.rank == 1 for score in scores))
    return Success(
        answers=[answer],
        prompt_tokens=sequence.given_tokens,
        completion_tokens=len(scores),
        prompt_computed=max(0, sequence.prompt_computed - len(scores)),
        first_token_seconds=round(sequence.first_token_seconds, 4),
    )


def choice_probabilities(choices: list[str], sequences: list[Sequence]) -> dict[str, float]:
    """Return, for each choice, the probability that it is the longest one with which the answer begins.

    So `1` does not get the share of `10`. The probabilities are normalized over the choices.
    """
    tokens = [sequence.own_prompt[sequence.given_tokens :] for sequence in sequences]
    totals = [_log_likelihood(sequence) for sequence in sequences]
    highest = max(totals)
    weights = [math.exp(total - highest) for total in totals]
    longest_first = sorted(range(len(choices)), key=lambda index: -len(tokens[index]))
    for position, index in enumerate(longest_first):
        own = tokens[index]
        longer = (other for other in longest_first[:position] if len(tokens[other]) > len(own))
        taken = math.fsum(weights[other] for other in longer if tokens[other][: len(own)] == own)
        weights[index] = max(0.0, weights[index] - taken)
    whole = math.fsum(weights)
    return {choice: weight / whole for choice, weight in zip(choices, weights, strict=True)}


def _log_likelihood(sequence: Sequence) -> float:
    return sum((max(score.logprob, LOWEST_LOGPROB) for score in sequence.prompt_scores), 0.0)
