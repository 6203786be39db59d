"""Steers one sample: through its thinking, within a budget, and then through its grammar."""

from collections import deque

import numpy as np

from warmbatch_worker.result import Failure
from warmbatch_worker.text.constraints.matching import Cursor, Mask
from warmbatch_worker.text.reasoning import Thought


class AnswerGuide:
    def __init__(
        self, cursor: Cursor | None, thought: Thought | None, budget: int | None, ends: frozenset[int], size: int
    ) -> None:
        self._cursor, self._thought, self._budget, self._ends, self._size = cursor, thought, budget, ends, size
        self._gap: deque[int] = deque()

    @property
    def forced(self) -> int | None:
        if self._thought and self._thought.phase != "answering":
            is_spent = self._budget is not None and len(self._thought.tokens) >= self._budget
            return self._thought.markers.closer if is_spent and self._thought.phase == "thinking" else None
        if self._gap:
            return self._gap[0]
        return self._cursor.forced if self._cursor else None

    @property
    def is_steering(self) -> bool:
        return self._cursor is not None or self.forced is not None

    @property
    def is_complete(self) -> bool:
        return self._is_answering and self._cursor is not None and self._cursor.state.must_end

    @property
    def failure(self) -> Failure | None:
        if not (self._cursor and (error := self._cursor.state.error)):
            return None
        message = f"The constraint could not be followed ({error}); simplify it."
        return Failure("no_token_allowed", message, "structured_outputs")

    @property
    def plain_grammar(self) -> str | None:
        return self._cursor.grammar_text if self._cursor and self._is_answering else None

    def allowed(self) -> Mask:
        """An answer with a grammar can end only where that is satisfied, so not while it thinks."""
        if (forced := self.forced) is not None:
            mask = np.zeros(self._size, np.bool_)
            mask[forced] = True
            return mask
        assert self._cursor
        is_thinking = self._thought is not None and self._thought.phase == "thinking"
        mask = np.ones(self._size, np.bool_) if is_thinking else self._cursor.allowed()
        mask[list(self._ends)] = self._cursor.state.may_end and not is_thinking
        if self._thought and self._thought.phase == "undecided":
            mask[self._thought.markers.opener] = self._budget != 0
        return mask

    def take(self, token: int) -> None:
        if self._thought and self._thought.take(token):
            if self._thought.phase == "answering" and self._cursor:
                self._gap.extend(self._thought.markers.gap)
        elif self._gap:
            self._gap.popleft()
        elif self._cursor:
            self._cursor.take(token)

    @property
    def _is_answering(self) -> bool:
        return not self._gap and (self._thought is None or self._thought.phase == "answering")
