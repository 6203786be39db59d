"""Drafts by n-gram lookup: an answer goes on as its last few tokens did earlier, in the prompt or the answer."""

from itertools import accumulate
from operator import mul
from typing import NamedTuple

from warmbatch_worker.engines.planned.scheduler import SequenceState
from warmbatch_worker.engines.planned.speculation.drafter import AcceptanceRate, Drafts, Lengths

_LONGEST_MATCH = 8


class _Match(NamedTuple):
    text: str  # A character for each known token, so that `rfind` does the search.
    length: int = 0  # How many of the last tokens were found earlier.
    tokens: tuple[int, ...] = ()


class NgramDrafter:
    needs_all_blocks = False

    def __init__(self) -> None:
        self._matches: dict[SequenceState, _Match] = {}
        self._by_match = [AcceptanceRate(length / (length + 3)) for length in range(_LONGEST_MATCH + 1)]

    def acceptance_rates(self, max_lengths: Lengths) -> dict[SequenceState, list[float]]:
        self._matches = {state: self._find_match(state, max_length) for state, max_length in max_lengths.items()}
        return {
            state: list(accumulate((self._rate(match, at).value for at in range(len(match.tokens))), mul))
            for state, match in self._matches.items()
        }

    def seconds(self, lengths: Lengths) -> float:
        return 0.0

    def draft(self, lengths: Lengths) -> Drafts:
        return {state: list(self._matches[state].tokens[:length]) for state, length in lengths.items()}

    def record_accepted(self, accepted: Drafts) -> None:
        """Learn from the drafts that were not worth verifying too, so as to notice when they become so."""
        for state, tokens in accepted.items():
            match = self._matches[state]
            for at, (drafted_token, token) in enumerate(zip(match.tokens, tokens, strict=False)):
                self._rate(match, at).record(drafted_token == token)
                if drafted_token != token:
                    break

    def warm_up(self) -> None:
        pass

    def clear(self) -> None:
        self._matches = {}

    def _rate(self, match: _Match, at: int) -> AcceptanceRate:
        return self._by_match[min(match.length + at, _LONGEST_MATCH)]

    def _find_match(self, state: SequenceState, max_length: int) -> _Match:
        text = self._matches[state].text if state in self._matches else ""
        text += "".join(map(chr, state.tokens(state.sequence.params.virtual_tokens + len(text), state.num_tokens)))
        best = _Match(text)
        for length in range(1, _LONGEST_MATCH + 1):
            if (start := text.rfind(text[-length:], 0, -1)) < 0:
                break
            after = text[start + length : start + length + max_length]
            draft = (after * max_length)[:max_length]  # A draft that reaches the end repeats.
            best = _Match(text, length, tuple(map(ord, draft)))
        return best
