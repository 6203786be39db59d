"""Tells a reasoning model's thinking from its answer."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

_SPELLINGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"))
_TAIL = 8  # A template ends with a marker, if it has one, and some line breaks.

Phase = Literal["undecided", "thinking", "answering"]


class Markers(NamedTuple):
    opener: int
    closer: int
    gap: list[int]  # What a model writes between the closer and its answer.


def marker_spellings(tokenizer: Any) -> tuple[str, str] | None:
    """Return the opening and the closing marker of thinking, if the tokenizer has a token for each."""
    added = tokenizer.get_added_vocab()
    return next(((opener, closer) for opener, closer in _SPELLINGS if opener in added and closer in added), None)


def find_markers(tokenizer: Any) -> Markers | None:
    if not (spellings := marker_spellings(tokenizer)):
        return None
    opener, closer = tokenizer.convert_tokens_to_ids(list(spellings))
    gap = tokenizer.encode("\n\n", add_special_tokens=False) if spellings[0] == "<think>" else []
    return Markers(opener, closer, gap)


def phase_after(prompt: list[int], markers: Markers, piece: Callable[[int], str]) -> Phase:
    """Return the phase in which the answer to a prompt begins.

    Some templates open the thinking themselves, and close it at once if it is switched off.
    """
    for token in reversed(prompt[-_TAIL:]):
        if token == markers.opener:
            return "thinking"
        if token == markers.closer:
            return "answering"
        if piece(token).strip():
            break
    return "undecided"


class ReasoningTracker(Protocol):
    tokens: list[int]  # The reasoning's text.
    length: int  # The number of tokens before the answer.

    def accept_token(self, token: int) -> bool:
        """Advance by a token, and return whether it comes before the answer."""


class ReasoningState:
    """Tracks which of a sequence's tokens are reasoning."""

    def __init__(self, markers: Markers, phase: Phase) -> None:
        self.markers = markers
        self.phase = phase
        self.tokens: list[int] = []  # The tokens between the markers.
        self.length = 0  # The number of tokens, the markers included.

    def accept_token(self, token: int) -> bool:
        """Advance by a token, and return whether it is part of the reasoning."""
        if self.phase == "answering" or (self.phase == "undecided" and token != self.markers.opener):
            self.phase = "answering"
            return False
        if self.phase == "thinking" and token != self.markers.closer:
            self.tokens.append(token)
        self.phase = "answering" if token == self.markers.closer else "thinking"
        self.length += 1
        return True
