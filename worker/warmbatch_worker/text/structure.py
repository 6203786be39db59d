"""What gives an answer a structure: thinking before it, a constraint on it, calls in it."""

import json
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import msgspec

from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Chat, Constraint, Prompt, Request, Tools
from warmbatch_worker.result import Failure, ToolCall
from warmbatch_worker.text.chat.template import ChatTemplate
from warmbatch_worker.text.constraints.answers import checked_answer
from warmbatch_worker.text.constraints.error_messages import unusable
from warmbatch_worker.text.constraints.grammars import (
    after_a_space,
    grammar_of,
    literals_of,
    parameters_of,
    without_forcing,
)
from warmbatch_worker.text.constraints.matching import CompiledGrammar, GrammarCompiler, GrammarMatcher
from warmbatch_worker.text.detokenizer import IncrementalDetokenizer, Vocabulary
from warmbatch_worker.text.grammar_state import AnswerGrammarState
from warmbatch_worker.text.reasoning import ReasoningState, find_markers, phase_after
from warmbatch_worker.text.tools import CallStyle, read_calls


class Parts(NamedTuple):
    thinking: list[int] | None  # None if it did not think.
    answer_start: int  # The number of tokens before the answer.


class OutputStructure:
    def __init__(
        self,
        tokenizer: Any,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        size: int,
        end_tokens: frozenset[int],
        continues_prompt: bool,
    ) -> None:
        self._tokenizer, self._template, self._vocabulary, self._size = tokenizer, template, vocabulary, size
        self._continues_prompt = continues_prompt
        self._grammars, self.markers = GrammarCompiler(tokenizer, size, end_tokens), find_markers(tokenizer)
        self._added: dict[str, int] = tokenizer.get_added_vocab()
        self._grammar = lru_cache(128)(self._grammar_of)

    def reasoning_state(self, prompt: Prompt, tokens: list[int]) -> ReasoningState | None:
        """A completion is plain text, and a message that is continued has begun its answer."""
        if not (self.markers and isinstance(prompt, Chat)):
            return None
        phase = phase_after(tokens, self.markers, self._vocabulary.piece)
        return None if phase == "undecided" and prompt.continue_final_message else ReasoningState(self.markers, phase)

    def grammar_states(
        self, request: Request, prompt: Prompt, tokens: list[int]
    ) -> Callable[..., AnswerGrammarState | None]:
        """A maker of a grammar state for each sequence, from its end tokens."""
        if request.thinking_budget and not self.markers:
            message = "The model has no tokens that mark its thinking; ask for no thinking, and no budget."
            raise BadRequest(message, "thinking_token_budget", "unsupported_value")
        grammar = None
        if request.is_constrained:
            compiled = self._grammar(request.constraint, request.tools and msgspec.json.encode(request.tools))
            if isinstance(compiled, Failure):
                raise BadRequest(compiled.message, compiled.param, compiled.code)
            grammar = compiled

        def grammar_state(ends: frozenset[int]) -> AnswerGrammarState | None:
            reasoning_state = self.reasoning_state(prompt, tokens)
            if not grammar and (not reasoning_state or request.thinking_budget is None):
                return None
            return AnswerGrammarState(
                GrammarMatcher(grammar) if grammar else None, reasoning_state, request.thinking_budget, ends, self._size
            )

        return grammar_state

    def parts(self, request: Request, prompt: Prompt, tokens: list[int], answer: list[int]) -> Parts:
        reasoning_state = self.reasoning_state(prompt, tokens)
        for token in answer:
            if not (reasoning_state and reasoning_state.accept_token(token)):
                break
        if not (reasoning_state and reasoning_state.length):
            return Parts(None, 0)
        has_gap = request.is_constrained and reasoning_state.phase == "answering"
        return Parts(
            reasoning_state.tokens,
            min(len(answer), reasoning_state.length + len(reasoning_state.markers.gap) * has_gap),
        )

    def style(self, tools: Tools) -> CallStyle:
        style, added = self._template.call_style(tools), self._added
        marks = [(text, added[text]) for text in (style.opener, style.closer) if text in added]
        return style._replace(token_ids=tuple(mark for mark in marks if self._grammars.is_special(mark[1])))

    def detokenizer(self) -> IncrementalDetokenizer:
        """Return a transcript for a constrained answer. It gives exactly the text that the grammar saw."""
        return IncrementalDetokenizer(self._grammar_vocabulary, skip_special=False, mid_text=True, lead=self._lead)

    def finished(self, request: Request, text: str) -> tuple[str, list[ToolCall]]:
        """Split a complete answer into its text and its calls. Raises `BadRequest` if one breaks its schema."""
        calls: list[ToolCall] = []
        if tools := request.tools:
            text, written = read_calls(text, self.style(tools), tools)
            schemas = {function["name"]: parameters_of(function) for function in tools.functions}
            for call in written:
                calls.append(
                    ToolCall(call.name, checked_answer(call.arguments, json.dumps(schemas[call.name]), "tools"))
                )
        if request.constraint and request.constraint.kind == "json" and not calls:
            text = checked_answer(text, request.constraint.text, "structured_outputs")
        return text, calls

    @cached_property
    def _grammar_vocabulary(self) -> Vocabulary:
        pieces = self._grammars.pieces
        return Vocabulary(self._tokenizer, pieces.stand_ins) if pieces else self._vocabulary

    @cached_property
    def _lead(self) -> str:
        """An encoder-decoder begins a text of its own, whose first word has a space in SentencePiece, as others do."""
        pieces = self._grammars.pieces
        return " " if pieces and pieces.starts_with_space and not self._continues_prompt else ""

    def _grammar_of(self, constraint: Constraint | None, encoded: bytes | None) -> CompiledGrammar | Failure:
        """A failure is returned, so that it is cached too: a job's rows often share a constraint."""
        tools = msgspec.json.decode(encoded, type=Tools) if encoded else None
        try:
            text = grammar_of(constraint, tools, self.style(tools) if tools else None)
        except BadRequest as error:
            return Failure.of(error)
        if self._lead:
            text = after_a_space(text)
        if constraint and self._spells_a_special_token(constraint):
            text = without_forcing(text)
        grammar = self._grammars.compiled(text)
        cause = grammar.error
        if constraint and not cause and (pieces := self._grammars.pieces):
            for literal in literals_of(constraint):
                if not pieces.can_spell(literal):
                    cause = f"the model has no tokens for {literal[:80]!r}"
                    break
        return Failure.of(unusable(cause, bool(tools))) if cause else grammar

    def _spells_a_special_token(self, constraint: Constraint) -> bool:
        texts = "\n".join([constraint.text, *literals_of(constraint)])
        return any(spelling in texts and self._grammars.is_special(token) for spelling, token in self._added.items())
