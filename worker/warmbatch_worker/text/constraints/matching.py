"""Follows answers through a grammar. Answers that begin alike share the work, and most classifications all of it."""

import threading
from collections import deque
from functools import lru_cache
from typing import Any, NamedTuple

import llguidance
import numpy as np
from numpy.typing import NDArray

from warmbatch_worker.text.constraints.error_messages import plain_cause
from warmbatch_worker.text.constraints.grammars import PARSER_LIMITS
from warmbatch_worker.text.constraints.pieces import PieceVocabulary

_GRAMMARS_KEPT = 128
_SHARED_DEPTH = 48  # In tokens.
_SHARED_STATES = 256  # For each grammar. Each holds a bit for every token.

Mask = NDArray[np.bool_]


class MatcherState(NamedTuple):
    forced_tokens: list[int]  # The tokens that must come next. Without any, `allowed` has a bit for each that may.
    allowed: bytes = b""
    may_end: bool = False
    must_end: bool = False
    error: str = ""


class GrammarCompiler:
    """Compiles grammars for one tokenizer, and keeps the recent ones."""

    def __init__(self, tokenizer: Any, vocabulary_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._size = vocabulary_size
        self._ends = end_tokens
        self._prepared: llguidance.LLTokenizer | None = None
        self._pieces: PieceVocabulary | None = None
        self._compile = lru_cache(_GRAMMARS_KEPT)(self._compile_anew)
        self._compiling = threading.Lock()

    @property
    def pieces(self) -> PieceVocabulary | None:
        """The vocabulary as the grammars see it, if it is one that llguidance cannot read by itself."""
        with self._compiling:
            self._prepare()
            return self._pieces

    def compiled(self, grammar: str) -> "CompiledGrammar":
        with self._compiling:  # Shards that open together would each compile it.
            return self._compile(grammar)

    def is_special(self, token: int) -> bool:
        with self._compiling:
            return self._prepare().is_special_token(token)

    def _compile_anew(self, grammar: str) -> "CompiledGrammar":
        matcher = llguidance.LLMatcher(self._prepare(), grammar, log_level=0, limits=PARSER_LIMITS)
        return CompiledGrammar(grammar, matcher, self._size)

    def _prepare(self) -> llguidance.LLTokenizer:
        """Return llguidance's tokenizer. It is made on first use, which a job without constraints is spared."""
        from llguidance.hf import from_tokenizer

        if self._prepared is None:
            ends = sorted(self._ends) or None
            try:
                self._prepared = from_tokenizer(self._tokenizer, max(self._size, len(self._tokenizer)), ends)
            except ValueError:  # It reads only fast tokenizers whose tokens are bytes, or fall back on bytes.
                self._pieces = PieceVocabulary(self._tokenizer, self._size, self._ends)
                self._prepared = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self._pieces), eos_token=ends)
        return self._prepared


class CompiledGrammar:
    def __init__(self, text: str, start: llguidance.LLMatcher, vocabulary_size: int) -> None:
        self.text = text
        self.start = start
        self.vocabulary_size = vocabulary_size
        self.states: dict[tuple[int, ...], MatcherState] = {(): _state_of(start.deep_copy())}
        self.error = self.states[()].error


class GrammarMatcher:
    """One answer's place in a grammar. It takes a matcher of its own only where no other answer has been."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar = grammar
        self._tokens: list[int] = []
        self._consumed = 0  # How many of the tokens `_matcher` has been given.
        self._matcher: llguidance.LLMatcher | None = None
        self.state = grammar.states[()]
        self._forced_ahead = deque(self.state.forced_tokens)

    @property
    def grammar_text(self) -> str:
        return self._grammar.text

    @property
    def forced_token(self) -> int | None:
        return self._forced_ahead[0] if self._forced_ahead else None

    def token_mask(self) -> Mask:
        size = self._grammar.vocabulary_size
        if self._forced_ahead:
            only: Mask = np.arange(size) == self._forced_ahead[0]
            return only
        return np.unpackbits(np.frombuffer(self.state.allowed, np.uint8), count=size, bitorder="little").view(np.bool_)

    def accept_token(self, token: int) -> None:
        self._tokens.append(token)
        if self._forced_ahead:
            self._forced_ahead.popleft()
        if not self._forced_ahead:
            self.state = self._look_up()
            self._forced_ahead.extend(self.state.forced_tokens)

    def _look_up(self) -> MatcherState:
        states = self._grammar.states
        key = tuple(self._tokens) if len(self._tokens) <= _SHARED_DEPTH else None
        if key is not None and (known := states.get(key)):
            return known
        self._matcher = self._matcher or self._grammar.start.deep_copy()
        self._matcher.consume_tokens(self._tokens[self._consumed :])
        self._consumed = len(self._tokens)
        state = _state_of(self._matcher)
        if key is not None and len(states) < _SHARED_STATES:
            states[key] = state
        return state


def _state_of(matcher: llguidance.LLMatcher) -> MatcherState:
    # Forced text that spells a special token would be tokenized as that token.
    if (forced_tokens := matcher.compute_ff_tokens()) and matcher.validate_tokens(forced_tokens) == len(forced_tokens):
        return MatcherState(forced_tokens)
    allowed = matcher.compute_bitmask()
    if matcher.is_error():
        return MatcherState([], b"\0", error=plain_cause(matcher.get_error()))
    may_end = matcher.is_accepting()
    return MatcherState(forced_tokens=[], allowed=allowed, may_end=may_end, must_end=may_end and matcher.is_stopped())
