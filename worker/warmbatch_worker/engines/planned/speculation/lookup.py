"""Guesses that an answer goes on as its last few tokens did earlier, in the prompt or in the answer itself."""

from itertools import accumulate
from operator import mul
from typing import NamedTuple

from warmbatch_worker.engines.planned.scheduler import Sequence
from warmbatch_worker.engines.planned.speculation.drafter import Chance, Drafts, Lengths

_LONGEST_MATCH = 8


class _Guess(NamedTuple):
    text: str  # A character for each known token, so that `rfind` does the search.
    match: int = 0
    tokens: tuple[int, ...] = ()


class Lookup:
    def __init__(self) -> None:
        self._guesses: dict[Sequence, _Guess] = {}
        self._by_match = [Chance(length / (length + 3)) for length in range(_LONGEST_MATCH + 1)]

    def chances(self, rooms: Lengths) -> dict[Sequence, list[float]]:
        self._guesses = {sequence: self._guess(sequence, room) for sequence, room in rooms.items()}
        return {
            sequence: list(accumulate((self._chance(guess, at).value for at in range(len(guess.tokens))), mul))
            for sequence, guess in self._guesses.items()
        }

    def seconds(self, lengths: Lengths) -> float:
        return 0.0

    def draft(self, lengths: Lengths) -> Drafts:
        return {sequence: list(self._guesses[sequence].tokens[:length]) for sequence, length in lengths.items()}

    def learn(self, taken: Drafts) -> None:
        """Also from the guesses that were not worth checking, so it sees when they become so."""
        for sequence, tokens in taken.items():
            guess = self._guesses[sequence]
            for at, (guessed, token) in enumerate(zip(guess.tokens, tokens, strict=False)):
                self._chance(guess, at).note(guessed == token)
                if guessed != token:
                    break

    def warm_up(self) -> None:
        pass

    def clear(self) -> None:
        self._guesses = {}

    def _chance(self, guess: _Guess, at: int) -> Chance:
        return self._by_match[min(guess.match + at, _LONGEST_MATCH)]

    def _guess(self, sequence: Sequence, room: int) -> _Guess:
        text = self._guesses[sequence].text if sequence in self._guesses else ""
        text += "".join(map(chr, sequence.tokens(sequence.sample.rules.virtual_tokens + len(text), sequence.known)))
        best = _Guess(text)
        for length in range(1, _LONGEST_MATCH + 1):
            if (start := text.rfind(text[-length:], 0, -1)) < 0:
                break
            after = text[start + length : start + length + room]
            best = _Guess(text, length, tuple(map(ord, (after * room)[:room])))  # One that reaches the end repeats.
        return best
