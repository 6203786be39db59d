"""Holds one sequence to its thinking budget while it reasons, and then to its grammar."""

from collections import deque

import numpy as np

from warmbatch_worker.result import Failure
from warmbatch_worker.text.constraints.matching import GrammarMatcher, Mask
from warmbatch_worker.text.reasoning import ReasoningState


class AnswerGrammarState:
    """Implements the engines' `GrammarState`. `budget` is the most tokens of reasoning, and `size` the vocabulary's."""

    def __init__(
        self,
        matcher: GrammarMatcher | None,
        reasoning: ReasoningState | None,
        budget: int | None,
        ends: frozenset[int],
        size: int,
    ) -> None:
        self._matcher = matcher
        self._reasoning = reasoning
        self._budget = budget
        self._ends = ends
        self._size = size
        self._gap: deque[int] = deque()  # The tokens that are still due between the reasoning and the answer.

    @property
    def forced_token(self) -> int | None:
        if self._reasoning and self._reasoning.phase != "answering":
            is_spent = self._budget is not None and len(self._reasoning.tokens) >= self._budget
            return self._reasoning.markers.closer if is_spent and self._reasoning.phase == "thinking" else None
        if self._gap:
            return self._gap[0]
        return self._matcher.forced_token if self._matcher else None

    @property
    def is_masking(self) -> bool:
        return self._matcher is not None or self.forced_token is not None

    @property
    def is_complete(self) -> bool:
        return self._is_answering and self._matcher is not None and self._matcher.state.must_end

    @property
    def failure(self) -> Failure | None:
        if not (self._matcher and (error := self._matcher.state.error)):
            return None
        message = f"The constraint could not be followed ({error}); simplify it."
        return Failure("no_token_allowed", message, "structured_outputs")

    @property
    def plain_grammar(self) -> str | None:
        return self._matcher.grammar_text if self._matcher and self._is_answering else None

    def token_mask(self) -> Mask:
        """Return which tokens may come next. An answer can end only where its grammar is satisfied."""
        if (forced := self.forced_token) is not None:
            mask = np.zeros(self._size, np.bool_)
            mask[forced] = True
            return mask
        assert self._matcher
        is_thinking = self._reasoning is not None and self._reasoning.phase == "thinking"
        mask = np.ones(self._size, np.bool_) if is_thinking else self._matcher.token_mask()
        mask[list(self._ends)] = self._matcher.state.may_end and not is_thinking
        if self._reasoning and self._reasoning.phase == "undecided":
            mask[self._reasoning.markers.opener] = self._budget != 0
        return mask

    def accept_token(self, token: int) -> None:
        if self._reasoning and self._reasoning.accept_token(token):
            if self._reasoning.phase == "answering" and self._matcher:
                self._gap.extend(self._reasoning.markers.gap)
        elif self._gap:
            self._gap.popleft()
        elif self._matcher:
            self._matcher.accept_token(token)

    @property
    def _is_answering(self) -> bool:
        return not self._gap and (self._reasoning is None or self._reasoning.phase == "answering")
