"""gpt-oss's channels. Its turn is a series of messages, each with a header that says what kind of message it is:

<|channel|>analysis<|message|>THINKING<|end|><|start|>assistant<|channel|>final<|message|>ANSWER
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS
"""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from warmbatch_worker.result import Failure
from warmbatch_worker.text.constraints.matching import Mask
from warmbatch_worker.text.grammar_state import AnswerGrammarState

_CONTROLS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>")
_RECIPIENT = re.compile(r"to=functions\.(.+?)(?: |<\||$)")


@dataclass(frozen=True, kw_only=True)
class Channels:
    """The format's token ids."""

    channel: int
    message: int
    end: int
    turn: list[int]  # What begins each of the model's messages. The prompt ends with it.
    analysis: list[int]
    final: list[int]
    commentary: list[int]
    line_break: list[int]


def find_channels(tokenizer: Any) -> Channels | None:
    added = tokenizer.get_added_vocab()
    if not all(control in added for control in _CONTROLS):
        return None

    def encode(word: str) -> list[int]:
        return list(tokenizer.encode(word, add_special_tokens=False))

    return Channels(
        channel=added["<|channel|>"],
        message=added["<|message|>"],
        end=added["<|end|>"],
        turn=[added["<|start|>"], *encode("assistant")],
        analysis=encode("analysis"),
        final=encode("final"),
        commentary=encode("commentary"),
        line_break=encode("\n"),
    )


class ChannelReader:
    """Tracks which of a sequence's tokens come before its answer: a final message, or a function's arguments."""

    def __init__(self, channels: Channels, piece: Callable[[int], str]) -> None:
        self._channels = channels
        self._piece = piece
        self._header: list[int] | None = []  # None within a message.
        self._is_answering = False
        self.tokens: list[int] = []  # The text of the messages before the answer.
        self.length = 0  # The number of tokens before the answer, the headers included.
        self.function: str | None = None

    def accept_token(self, token: int) -> bool:
        """Advance by a token, and return whether it comes before the answer."""
        channels = self._channels
        if self._is_answering or (not self.length and token != channels.channel):
            self._is_answering = True
            return False
        self.length += 1
        if self._header is None:
            if token == channels.end:
                self._header = []
            else:
                self.tokens.append(token)
        elif token == channels.message:
            self._read_header("".join(map(self._piece, self._header)))
            self._header = None
        else:
            self._header.append(token)
        return True

    def _read_header(self, header: str) -> None:
        if recipient := _RECIPIENT.search(header):
            self.function = recipient[1]
        self._is_answering = recipient is not None or "<|channel|>final" in header
        if self.tokens and not self._is_answering:
            self.tokens += self._channels.line_break


class ChannelGrammarState:
    """Holds a sequence to at most one message of thinking, and then to an answer or a call.

    It implements the engines' `GrammarState`. `answer` holds the final message, and `call` all that follows the word
    `commentary`. Either is None if the row does not allow it.
    """

    plain_grammar = None

    def __init__(
        self,
        channels: Channels,
        answer: AnswerGrammarState | None,
        call: AnswerGrammarState | None,
        budget: int | None,
        ends: frozenset[int],
        size: int,
    ) -> None:
        self._channels = channels
        self._budget = budget
        self._ends = ends
        self._size = size
        self._due = deque([channels.channel])  # The tokens that must come next.
        self._thought: int | None = None  # While it thinks, the number of tokens so far.
        self._last: AnswerGrammarState | None = None  # It holds the last message, once that has been chosen.
        # By a channel's first token: the rest of its header, and what holds its message.
        self._choices: dict[int, tuple[list[int], AnswerGrammarState | None]] = {}
        if budget != 0:
            self._offer([*channels.analysis, channels.message], None)
        if answer:
            self._offer([*channels.final, channels.message], answer)
        if call:
            self._offer(channels.commentary, call)

    @property
    def forced_token(self) -> int | None:
        if self._due:
            return self._due[0]
        if self._last:
            return self._last.forced_token
        if self._thought is not None:
            return self._channels.end if self._thought == self._budget else None
        return next(iter(self._choices)) if len(self._choices) == 1 else None

    @property
    def is_masking(self) -> bool:
        return bool(self._due) or self._last is None or self._last.is_masking

    @property
    def is_complete(self) -> bool:
        return not self._due and self._last is not None and self._last.is_complete

    @property
    def failure(self) -> Failure | None:
        return self._last.failure if self._last else None

    def token_mask(self) -> Mask:
        if self._last and not self._due:
            return self._last.token_mask()
        mask = np.zeros(self._size, np.bool_)
        if (forced := self.forced_token) is not None:
            mask[forced] = True
        elif self._thought is None:
            mask[list(self._choices)] = True
        else:
            mask[:] = True
            mask[list(self._ends)] = False
        return mask

    def accept_token(self, token: int) -> None:
        if self._due:
            self._due.popleft()
        elif self._last:
            self._last.accept_token(token)
        elif self._thought is None:
            header, self._last = self._choices.pop(token)
            self._due.extend(header)
            self._thought = None if self._last else 0
        elif token == self._channels.end:
            self._thought = None
            self._due.extend([*self._channels.turn, self._channels.channel])
        else:
            self._thought += 1

    def _offer(self, header: list[int], state: AnswerGrammarState | None) -> None:
        self._choices[header[0]] = header[1:], state
