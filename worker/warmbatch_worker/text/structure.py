"""Structured output: the reasoning before an answer, the grammar that it follows, and the tool calls in it."""

import json
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import msgspec

from warmbatch_worker.engines.base import GrammarState
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Chat, Constraint, Prompt, Request, Tools
from warmbatch_worker.result import Failure, ToolCall
from warmbatch_worker.text.channels import ChannelGrammarState, ChannelReader, find_channels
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
from warmbatch_worker.text.tools import CallStyle, read_call_of, read_calls


class Parts(NamedTuple):
    thinking: list[int] | None  # None if it did not think.
    answer_start: int  # The number of tokens before the answer.
    function: str | None = None  # The function that the answer is the arguments of, if a header has named one.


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
        self._tokenizer = tokenizer
        self._template = template
        self._vocabulary = vocabulary
        self._size = size
        self._continues_prompt = continues_prompt
        self._compiler = GrammarCompiler(tokenizer, size, end_tokens)
        self._markers = find_markers(tokenizer)
        self._channels = find_channels(tokenizer)
        self._added: dict[str, int] = tokenizer.get_added_vocab()
        self._grammar = lru_cache(128)(self._grammar_of)

    @property
    def has_reasoning(self) -> bool:
        return bool(self._markers or self._channels)

    def reasoning_state(self, prompt: Prompt, tokens: list[int]) -> ReasoningState | ChannelReader | None:
        """Return a tracker of the answer's reasoning, or None if it can have none.

        A completion is plain text, and a message that is continued has begun its answer.
        """
        if not isinstance(prompt, Chat):
            return None
        if self._channels and tokens[-len(self._channels.turn) :] == self._channels.turn:
            return ChannelReader(self._channels, self._vocabulary.piece)
        if not self._markers:
            return None
        phase = phase_after(tokens, self._markers, self._vocabulary.piece)
        return None if phase == "undecided" and prompt.continue_final_message else ReasoningState(self._markers, phase)

    def may_think(self, prompt: Prompt, tokens: list[int]) -> bool:
        """Return whether reasoning may come before the answer."""
        reasoning = self.reasoning_state(prompt, tokens)
        if not isinstance(reasoning, ReasoningState):
            return reasoning is not None
        is_switched_off = isinstance(prompt, Chat) and prompt.template_variables.get("enable_thinking") is False
        return reasoning.phase == "thinking" or (reasoning.phase == "undecided" and not is_switched_off)

    def grammar_for(self, request: Request) -> CompiledGrammar | None:
        """Return the grammar of the request's constraint and tools, if it has any.

        Raise `BadRequest` if the model cannot be held to them, or to the request's thinking budget.
        """
        if request.thinking_budget and not self.has_reasoning:
            message = "The model has no tokens that mark its thinking; ask for no thinking, and no budget."
            raise BadRequest(message, "thinking_token_budget", "unsupported_value")
        return self._compiled(request.constraint, request.tools) if request.is_constrained else None

    def grammar_state(
        self,
        request: Request,
        grammar: CompiledGrammar | None,
        prompt: Prompt,
        tokens: list[int],
        end_tokens: frozenset[int],
    ) -> GrammarState | None:
        """Return a new state for one sequence, or None if neither a grammar nor a thinking budget holds it."""
        reasoning = self.reasoning_state(prompt, tokens)
        if not grammar and (not reasoning or request.thinking_budget is None):
            return None
        if isinstance(reasoning, ChannelReader):
            return self._channel_state(request, grammar, end_tokens)
        if self._calls_in_channel(request):
            message = "This model calls tools only in a turn of its own; let the chat template begin the answer."
            raise BadRequest(message, "tools", "unsupported_value")
        return AnswerGrammarState(
            matcher=GrammarMatcher(grammar) if grammar else None,
            reasoning=reasoning,
            budget=request.thinking_budget,
            ends=end_tokens,
            size=self._size,
        )

    def parts(self, request: Request, prompt: Prompt, tokens: list[int], answer: list[int]) -> Parts:
        """Split the generated tokens into the reasoning and the answer that follows it."""
        reasoning = self.reasoning_state(prompt, tokens)
        for token in answer:
            if not (reasoning and reasoning.accept_token(token)):
                break
        if not (reasoning and reasoning.length):
            return Parts(None, 0)
        if isinstance(reasoning, ChannelReader):
            return Parts(reasoning.tokens, reasoning.length, reasoning.function)
        answer_start = reasoning.length
        if request.is_constrained and reasoning.phase == "answering":
            answer_start += len(reasoning.markers.gap)
        return Parts(reasoning.tokens, min(len(answer), answer_start))

    def style(self, tools: Tools) -> CallStyle:
        style = self._template.call_style(tools)
        added = self._added
        marks = [(text, added[text]) for text in (style.opener, style.closer) if text in added]
        return style._replace(token_ids=tuple(mark for mark in marks if self._compiler.is_special(mark[1])))

    def detokenizer(self) -> IncrementalDetokenizer:
        """Return a detokenizer for a constrained answer. It gives exactly the text that the grammar saw."""
        return IncrementalDetokenizer(self._grammar_vocabulary, skip_special=False, mid_text=True, lead=self._lead)

    def finished(self, request: Request, text: str, function: str | None) -> tuple[str, list[ToolCall]]:
        """Split a complete answer into its text and its calls. Raises `BadRequest` if one breaks its schema."""
        calls: list[ToolCall] = []
        if tools := request.tools:
            if self._calls_in_channel(request):
                text, written = read_call_of(function, text) if function else (text, [])
            else:
                text, written = read_calls(text, self.style(tools), tools)
            schemas = {each["name"]: parameters_of(each) for each in tools.functions}
            for call in written:
                calls.append(
                    ToolCall(call.name, checked_answer(call.arguments, json.dumps(schemas[call.name]), "tools"))
                )
        if request.constraint and request.constraint.kind == "json" and not calls:
            text = checked_answer(text, request.constraint.text, "structured_outputs")
        return text, calls

    def _calls_in_channel(self, request: Request) -> bool:
        return request.tools is not None and self._template.call_style(request.tools).is_in_channel

    def _channel_state(self, request: Request, grammar: CompiledGrammar | None, ends: frozenset[int]) -> GrammarState:
        """Where calls have a channel of their own, `grammar` is theirs, and the answer needs another."""

        def held_to(grammar: CompiledGrammar | None) -> AnswerGrammarState:
            matcher = GrammarMatcher(grammar) if grammar else None
            return AnswerGrammarState(matcher=matcher, reasoning=None, budget=None, ends=ends, size=self._size)

        answer: AnswerGrammarState | None = held_to(grammar)
        call = None
        if request.tools and self._calls_in_channel(request):
            call, answer = answer, None
            if request.tools.choice != "required":
                answer = held_to(self._compiled(request.constraint, None) if request.constraint else None)
        assert self._channels
        return ChannelGrammarState(self._channels, answer, call, request.thinking_budget, ends, self._size)

    def _compiled(self, constraint: Constraint | None, tools: Tools | None) -> CompiledGrammar:
        compiled = self._grammar(constraint, tools and msgspec.json.encode(tools))
        if isinstance(compiled, Failure):
            raise BadRequest(compiled.message, compiled.param, compiled.code)
        return compiled

    @cached_property
    def _grammar_vocabulary(self) -> Vocabulary:
        pieces = self._compiler.pieces
        return Vocabulary(self._tokenizer, pieces.stand_ins) if pieces else self._vocabulary

    @cached_property
    def _lead(self) -> str:
        """The text that an answer's first token begins with, and that is no part of the answer.

        An encoder-decoder begins a text of its own, and in SentencePiece even the first word has a space.
        """
        pieces = self._compiler.pieces
        return " " if pieces and pieces.starts_with_space and not self._continues_prompt else ""

    def _grammar_of(self, constraint: Constraint | None, encoded: bytes | None) -> CompiledGrammar | Failure:
        """Compile a grammar. A failure is returned, not raised, so that it is cached: rows often share a constraint."""
        tools = msgspec.json.decode(encoded, type=Tools) if encoded else None
        try:
            text = grammar_of(constraint, tools, self.style(tools) if tools else None)
        except BadRequest as error:
            return Failure.of(error)
        if self._lead:
            text = after_a_space(text)
        if constraint and self._spells_a_special_token(constraint):
            text = without_forcing(text)
        grammar = self._compiler.compiled(text)
        cause = grammar.error
        if constraint and not cause and (pieces := self._compiler.pieces):
            for literal in literals_of(constraint):
                if not pieces.can_spell(literal):
                    cause = f"the model has no tokens for {literal[:80]!r}"
                    break
        return Failure.of(unusable(cause, bool(tools))) if cause else grammar

    def _spells_a_special_token(self, constraint: Constraint) -> bool:
        texts = "\n".join([constraint.text, *literals_of(constraint)])
        return any(spelling in texts and self._compiler.is_special(token) for spelling, token in self._added.items())
