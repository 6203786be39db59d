"""What gives an answer a structure: thinking before it, a constraint on it, calls in it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Chat, Constraint, Prompt, Request, Tools
from warmbatch_worker.text.chat_template import ChatTemplate
from warmbatch_worker.text.decoding import Vocabulary
from warmbatch_worker.text.grammars import grammar_of, unusable
from warmbatch_worker.text.guide import AnswerGuide
from warmbatch_worker.text.matching import Cursor, Grammar, Grammars
from warmbatch_worker.text.reasoning import Thought, find_markers, phase_after
from warmbatch_worker.text.tools import CallStyle


class Parts(NamedTuple):
    thinking: list[int] | None  # None if it did not think.
    answer_start: int  # The number of tokens before the answer.


class Structure:
    def __init__(
        self, tokenizer: Any, template: ChatTemplate, vocabulary: Vocabulary, size: int, end_tokens: frozenset[int]
    ) -> None:
        self._template, self._vocabulary, self._size = template, vocabulary, size
        self._grammars, self.markers = Grammars(tokenizer, size, end_tokens), find_markers(tokenizer)
        self._added: dict[str, int] = tokenizer.get_added_vocab()
        self._grammar = lru_cache(128)(self._grammar_of)

    def thought(self, prompt: Prompt, tokens: list[int]) -> Thought | None:
        """A completion is plain text, and a message that is continued has begun its answer."""
        if not (self.markers and isinstance(prompt, Chat)):
            return None
        phase = phase_after(tokens, self.markers, self._vocabulary.piece)
        return None if phase == "undecided" and prompt.continue_final_message else Thought(self.markers, phase)

    def guides(self, request: Request, prompt: Prompt, tokens: list[int]) -> Callable[..., AnswerGuide | None]:
        """A maker of a guide for each sample, from its end tokens."""
        if request.thinking_budget and not self.markers:
            message = "The model has no tokens that mark its thinking; ask for no thinking, and no budget."
            raise BadRequest(message, "thinking_token_budget", "unsupported_value")
        grammar = None
        if request.is_constrained:
            grammar = self._grammar(request.constraint, request.tools and msgspec.json.encode(request.tools))
            if grammar.error:
                raise unusable(grammar.error, request.tools)

        def guide(ends: frozenset[int]) -> AnswerGuide | None:
            thought = self.thought(prompt, tokens)
            if not grammar and (not thought or request.thinking_budget is None):
                return None
            return AnswerGuide(Cursor(grammar) if grammar else None, thought, request.thinking_budget, ends, self._size)

        return guide

    def parts(self, request: Request, prompt: Prompt, tokens: list[int], answer: list[int]) -> Parts:
        thought = self.thought(prompt, tokens)
        for token in answer:
            if not (thought and thought.take(token)):
                break
        if not (thought and thought.length):
            return Parts(None, 0)
        has_gap = request.is_constrained and thought.phase == "answering"
        return Parts(thought.tokens, min(len(answer), thought.length + len(thought.markers.gap) * has_gap))

    def style(self, tools: Tools) -> CallStyle:
        style, added = self._template.call_style(tools), self._added
        marks = [(text, added[text]) for text in (style.opener, style.closer) if text in added]
        return style._replace(token_ids=tuple(mark for mark in marks if self._grammars.is_special(mark[1])))

    def _grammar_of(self, constraint: Constraint | None, encoded: bytes | None) -> Grammar:
        tools = msgspec.json.decode(encoded, type=Tools) if encoded else None
        style = self.style(tools) if tools else None
        return self._grammars.compiled(grammar_of(constraint, tools, style))
