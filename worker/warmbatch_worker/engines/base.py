"""The interface of an engine, and the sequences that it works on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from warmbatch_worker.engines.prompt_images import PromptImages
from warmbatch_worker.request import Sampling
from warmbatch_worker.result import Failure, FinishReason


class Score(NamedTuple):
    """The log-probability and rank of a token, before any penalty or temperature."""

    logprob: float
    rank: int
    alternatives: list[tuple[int, float]]  # Likeliest first.


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """A request's sampling and stopping parameters in token ids. The sequences of one prompt share them."""

    sampling: Sampling
    max_tokens: int
    min_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()
    banned_sequences: tuple[list[int], ...] = ()
    logprobs: int | None = None
    cache_salt: str = ""
    has_own_end_tokens: bool = False
    virtual_tokens: int = 0  # A prompt-tuning adapter's tokens, which begin the prompt, with ids past the vocabulary.
    unpooled: int = 0  # For an embedding: the first tokens, which its pooling leaves out.
    second_text: int = 0  # For a pair of texts: how many of the last tokens have the second token type.
    adapter: int = 0  # The LoRA adapter's number, from 1, or 0 for none. It is part of `cache_salt`.


class GrammarState(Protocol):
    """Holds one sequence to its grammar and its thinking budget."""

    @property
    def is_masking(self) -> bool:
        """Whether it rules out any next token."""

    @property
    def forced_token(self) -> int | None:
        """The only token that may come next, if there is just one."""

    @property
    def is_complete(self) -> bool:
        """Whether the grammar allows nothing more."""

    @property
    def failure(self) -> Failure | None:
        """Why the grammar cannot be followed any further, if it cannot."""

    @property
    def plain_grammar(self) -> str | None:
        """The grammar in llguidance's JSON, or None if the sequence is also held to something else."""

    def token_mask(self) -> Any:
        """Return a NumPy array that is true for each token that may come next."""

    def accept_token(self, token: int) -> None:
        """Advance by the token that was sampled."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """One prompt, and one answer to it that the engine fills in."""

    prompt: list[int]
    params: SamplingParams
    seed: int
    prompt_logprobs: int | None = None
    sample_index: int = 0  # Which of its prompt's `n` samples it is. They are added one after the other.
    # Called with each new token and whether the answer may end there; returns the stop string that it completes.
    find_stop: Callable[[int, bool], str | None] | None = None
    grammar_state: GrammarState | None = None
    is_truncated: bool = False
    given_tokens: int = 1  # How many tokens at the start of its own prompt get no score.
    scores_choice: bool = False  # It is a prompt with one of its row's choices, and counts for no usage.
    images: PromptImages | None = None

    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)  # For the prompt's tokens after `given_tokens`.
    finish_reason: FinishReason | None = None
    stopped_by: str | int | None = None
    failure: Failure | None = None
    prompt_computed: int = 0
    drafted: int = 0  # Tokens that speculative decoding drafted.
    accepted: int = 0  # Drafted tokens that were accepted.
    first_token_seconds: float = 0.0
    embedding: bytes = b""  # Or a classifier's logits.

    @property
    def own_prompt(self) -> list[int]:
        """The prompt without an adapter's virtual tokens."""
        return self.prompt[self.params.virtual_tokens :]

    @property
    def counts_prompt(self) -> bool:
        """Whether it is the one sequence for which its prompt counts as usage."""
        return self.sample_index == 0 and not self.scores_choice

    @property
    def prefix_key(self) -> list[int]:
        """Two prompts have the same keys and values for as many tokens as these begin alike."""
        return self.images.prefix_key if self.images else self.prompt

    @property
    def prefix_order(self) -> tuple[str, list[str], list[int]]:
        """A key that sorts the rows about one image together, and those as a walk through their prefix tree."""
        digests = [image.digest for image in self.images.images] if self.images else []
        return self.params.cache_salt, digests, self.prefix_key

    @property
    def next_to_score(self) -> int:
        """The position of the first prompt token that still needs a score."""
        return self.params.virtual_tokens + self.given_tokens + len(self.prompt_scores)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None or self.failure is not None

    def append(self, token: int, score: Score | None = None) -> None:
        """Take the next token, and decide whether the answer ends with it."""
        if self.params.max_tokens > 0:
            self.tokens.append(token)
            if score is not None:
                self.scores.append(score)
            if token in self.params.end_tokens:
                self.stopped_by = token
            else:
                self._follow(token)
        state = self.grammar_state
        is_complete = state and state.is_complete and len(self.tokens) >= self.params.min_tokens
        if self.stopped_by is not None or is_complete:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.params.max_tokens:
            self.finish_reason = "length"

    def append_forced(self) -> None:
        """Take the tokens that leave the model no choice, unless they need its scores or might be ruled out."""
        params = self.params
        if not self.grammar_state or params.logprobs is not None or self.prompt_logprobs is not None:
            return
        if params.sampling.allowed_token_ids is None and not params.banned_sequences:
            while not self.finished and (token := self.grammar_state.forced_token) is not None:
                self.append(token)

    def _follow(self, token: int) -> None:
        if self.grammar_state:
            self.grammar_state.accept_token(token)
            self.failure = self.grammar_state.failure
        if self.find_stop:
            self.stopped_by = self.find_stop(token, len(self.tokens) > self.params.min_tokens)


class Engine(Protocol):
    """Computes sequences, a step at a time. Only `check` may be called from another thread than the one that steps."""

    @property
    def has_room(self) -> bool:
        """Whether it will soon run short of sequences to start."""

    def check(self, sequence: Sequence) -> None:
        """Raise `BadRequest` if this engine could never finish the sequence."""

    def add(self, sequences: list[Sequence]) -> None:
        """Queue sequences that have passed `check`."""

    def step(self) -> list[Sequence]:
        """Do a bounded amount of work, and return the sequences that it finished."""

    def abort(self, sequences: list[Sequence]) -> None:
        """Drop unfinished sequences. No later step returns them."""

    def reset(self) -> None:
        """Drop every sequence and all that is cached, after a step that raised."""


def dummy_run(engine: Engine, tokens: int, adapter: int = 0) -> None:
    """Generate a few tokens on an idle engine."""
    # The salt keeps rows from sharing these tokens, which would hide them from the statistics.
    params = SamplingParams(Sampling(top_p=0.9), max_tokens=tokens, cache_salt=f"\0warm-up {adapter}", adapter=adapter)
    sequence = Sequence(prompt=[0], params=params, seed=0)
    engine.add([sequence])
    while not sequence.finished:
        engine.step()
