"""The processor of a model that generates text."""

import sys
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import xxhash

from warmbatch_worker.config.settings import ENCODER_TASKS
from warmbatch_worker.engines.base import SamplingParams, Score, Sequence
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Chat, Prompt, Request, Stopping
from warmbatch_worker.result import Answer, Choice, Failure, Position, RequestResult, Success, Token
from warmbatch_worker.text.detokenizer import IncrementalDetokenizer, StopChecker, Vocabulary
from warmbatch_worker.text.images import ImageFacts
from warmbatch_worker.text.prompts import PromptEncoder, field_of
from warmbatch_worker.text.scoring import LOWEST_LOGPROB, choice_probabilities, continuation_result
from warmbatch_worker.text.structure import OutputStructure

_MAX_REPORTED = 5_000_000  # Keeps a result line well under the gigabyte that can be sorted.


@dataclass(frozen=True)
class ModelFacts:
    """What the processor must know of the model and of its engine's limits."""

    context: int
    open_ended_context: int  # Where a row without `max_tokens` ends: less than the context if the cache is small.
    vocabulary_size: int
    end_tokens: frozenset[int]
    longest_prompt: int = sys.maxsize  # This and the next are set if the engine has limits of its own.
    longest_answer: int = sys.maxsize
    continues_prompt: bool = True  # An encoder-decoder's answer is a text of its own.
    bad_words: tuple[str, ...] = ()  # They are banned in every row.
    virtual_tokens: int = 0  # They count against every limit, but not as a row's own tokens.
    adapters: tuple[str, ...] = ()  # The names of the LoRA adapters that rows may choose.
    images: ImageFacts | None = None


class TextProcessor:
    dimensions = None

    def __init__(self, tokenizer: Any, facts: ModelFacts) -> None:
        self._given_facts = facts
        self._virtual_tokens = list(range(facts.vocabulary_size, facts.vocabulary_size + facts.virtual_tokens))
        facts = replace(
            facts,
            context=facts.context - facts.virtual_tokens,
            open_ended_context=facts.open_ended_context - facts.virtual_tokens,
            longest_prompt=facts.longest_prompt - facts.virtual_tokens,
        )
        self._tokenizer = tokenizer
        self._facts = facts
        self._encoder = PromptEncoder(tokenizer, facts.context, facts.images)
        self._vocabulary = Vocabulary(tokenizer)
        self._structure = OutputStructure(
            tokenizer=tokenizer,
            template=self._encoder.template,
            vocabulary=self._vocabulary,
            size=facts.vocabulary_size,
            end_tokens=facts.end_tokens,
            continues_prompt=facts.continues_prompt,
        )
        self.has_reasoning = self._structure.has_reasoning

    def for_tokenizer(self, tokenizer: Any, end_tokens: frozenset[int], images: ImageFacts | None) -> "TextProcessor":
        """Return a processor with the same limits for the tokenizer that came with new weights."""
        return TextProcessor(tokenizer, replace(self._given_facts, end_tokens=end_tokens, images=images))

    def to_sequences(self, request: Request, today: float) -> list[Sequence]:
        if request.task != "generate":
            message = f"This model generates text; use a model for {ENCODER_TASKS[request.task]} for this row."
            raise BadRequest(message, "url", "unsupported_value")
        if request.images and request.encoding.truncate_prompt_tokens:
            message = "A prompt with images cannot be truncated, as that could cut one; shorten its text instead."
            raise BadRequest(message, "truncate_prompt_tokens", "unsupported_value")
        self._check_tokens(request.sampling.logit_bias, "logit_bias")
        self._check_tokens(request.sampling.allowed_token_ids or [], "allowed_token_ids")
        self._check_tokens(request.stopping.stop_token_ids, "stop_token_ids")
        banned = self._banned_sequences([*request.sampling.bad_words, *self._facts.bad_words])
        sequences: list[Sequence] = []
        reported = 0
        for prompt in request.prompts:
            tokens, given = self._encode(request, prompt, today)
            if not tokens:
                raise BadRequest("The prompt has no tokens; give it some text.", field_of(prompt))
            self._check_tokens(tokens, field_of(prompt))
            params = self._params(request, self._max_tokens(request, prompt, len(tokens)), banned)
            reported += request.samples_per_prompt * request.reporting.entries(len(tokens), params.max_tokens)
            if reported > _MAX_REPORTED:
                message = (
                    f"The result could hold more than {_MAX_REPORTED:,} scores and echoed tokens; ask for fewer "
                    "log-probabilities, or lower `n` or `max_tokens`."
                )
                raise BadRequest(message, "logprobs")
            # With the prompt mixed in, rows that all say `seed: 0` still sample independently.
            content = array("q", tokens).tobytes() + "".join(image.digest for image in request.images).encode()
            stream = xxhash.xxh3_64_intdigest(content, seed=request.seed % 2**64)
            whole_prompt = self._virtual_tokens + tokens
            images = self._encoder.images_in(whole_prompt, request, today)
            grammar = self._structure.grammar_for(request)
            for sample_index in range(request.samples_per_prompt):
                sequence = Sequence(
                    prompt=whole_prompt,
                    params=params,
                    seed=xxhash.xxh3_64_intdigest(b"%d" % len(sequences), seed=stream),
                    sample_index=sample_index,
                    images=images,
                    grammar_state=self._structure.grammar_state(request, grammar, prompt, tokens, params.end_tokens),
                )
                if request.continuation is not None:
                    sequence.prompt_logprobs = 0
                    sequence.given_tokens = given
                elif sample_index == 0:
                    sequence.prompt_logprobs = request.reporting.prompt_alternatives
                if request.stopping.stop:
                    reasoning_state = self._structure.reasoning_state(prompt, tokens)
                    detokenizer = self._detokenizer(request, prompt)
                    sequence.find_stop = StopChecker(detokenizer, request.stopping.stop, reasoning_state)
                sequences.append(sequence)
        if request.reports_probabilities:
            sequences += self._choice_sequences(request, sequences[0].own_prompt, today)
        return sequences

    def _choice_sequences(self, request: Request, prompt_tokens: list[int], today: float) -> list[Sequence]:
        """Return a sequence that scores each choice. They take the prompt from the cache."""
        (prompt,) = request.prompts
        if self._structure.may_think(prompt, prompt_tokens):
            message = (
                "The model would think before it chooses, so its first words say nothing of the choices; add "
                "--no-thinking, or leave out --probabilities."
            )
            raise BadRequest(message, "probabilities", "unsupported_value")
        encoded = [
            self._encoder.with_continuation(prompt, request.encoding, today, choice)
            for choice in request.scored_choices
        ]
        given = min(given for _, given in encoded)  # A token may span the seam, and all must be scored from one place.
        plain = Request(
            [prompt], seed=0, cache_salt=request.cache_salt, stopping=Stopping(max_tokens=0), adapter=request.adapter
        )
        sequences = []
        for tokens, _ in encoded:
            self._check_tokens(tokens, field_of(prompt))
            whole_prompt = self._virtual_tokens + tokens
            sequence = Sequence(
                prompt=whole_prompt,
                params=self._params(plain, self._max_tokens(plain, prompt, len(tokens)), banned=()),
                seed=0,
                prompt_logprobs=0,
                given_tokens=given,
                scores_choice=True,
                images=self._encoder.images_in(whole_prompt, request, today),
            )
            sequences.append(sequence)
        return sequences

    def fits(self, request: Request, today: float) -> bool:
        """Return whether the prompt leaves room for its answer. Other faults are left for `to_sequences` to find."""
        try:
            return len(self._encode(request, request.prompts[0], today)[0]) <= self._room(request)
        except BadRequest as error:
            return error.code != "context_length_exceeded"

    def to_result(self, request: Request, sequences: list[Sequence]) -> RequestResult:
        if failure := next((sequence.failure for sequence in sequences if sequence.failure), None):
            return failure
        if request.continuation is not None:
            return continuation_result(*sequences)
        scored = [sequence for sequence in sequences if sequence.scores_choice]
        sequences = [sequence for sequence in sequences if not sequence.scores_choice]
        each = request.samples_per_prompt
        groups = [sequences[start : start + each] for start in range(0, len(sequences), each)]
        try:
            answers = [self._answer(request, *pair) for pair in zip(request.prompts, groups, strict=True)]
        except BadRequest as error:
            return Failure.of(error)
        if scored:
            probabilities = choice_probabilities(request.scored_choices, scored)
            answers = [msgspec.structs.replace(answers[0], probabilities=probabilities)]
        recomputed = sum(max(0, each.prompt_computed - len(each.prompt_scores) - 1) for each in scored)
        return Success(
            answers=answers,
            prompt_tokens=sum(len(group[0].prompt) - len(self._virtual_tokens) for group in groups),
            completion_tokens=sum(len(sequence.tokens) for sequence in sequences),
            prompt_computed=sum(sequence.prompt_computed for sequence in sequences) + recomputed,
            first_token_seconds=round(min(sequence.first_token_seconds for sequence in sequences), 4),
            drafted=sum(sequence.drafted for sequence in sequences),
            accepted=sum(sequence.accepted for sequence in sequences),
        )

    def _encode(self, request: Request, prompt: Prompt, today: float) -> tuple[list[int], int]:
        """Return the tokens of the prompt and any continuation, and how many of them are the prompt's."""
        if request.continuation is not None:
            return self._encoder.with_continuation(prompt, request.encoding, today, request.continuation)
        tokens = self._encoder.encode(prompt, request.encoding, self._room(request), today, request.tools)
        return tokens, len(tokens)

    def _adapter(self, name: str) -> int:
        """Return the adapter's number, from 1, or 0 if the row names none."""
        if name and name not in self._facts.adapters:
            raise BadRequest(f"The worker has no adapter {name!r}; give it with --adapter.", "model", "model_not_found")
        return self._facts.adapters.index(name) + 1 if name else 0

    def _room(self, request: Request) -> int:
        """Return how many tokens the prompt may have."""
        room = self._facts.context - (1 if request.stopping.max_tokens is None else request.stopping.max_tokens)
        if request.stopping.shrink_to_fit:  # A generous limit should not truncate the prompt away.
            room = max(room, self._facts.context // 2)
        return min(room, self._facts.longest_prompt)

    def _check_tokens(self, tokens: Iterable[int], field: str) -> None:
        if (highest := max(tokens, default=0)) >= self._facts.vocabulary_size:
            last = self._facts.vocabulary_size - 1
            raise BadRequest(f"`{field}` has the token id {highest}, and the model's ids end at {last}.", field)

    def _max_tokens(self, request: Request, prompt: Prompt, length: int) -> int:
        """Return the answer's token limit. Raise `BadRequest` if it does not fit beside a prompt of that length."""
        stopping = request.stopping
        context = self._facts.context
        wanted = stopping.max_tokens
        if wanted is None or stopping.shrink_to_fit:
            room = min(self._facts.open_ended_context - length, self._facts.longest_answer)
            wanted = max(1, stopping.min_tokens, room if wanted is None else min(room, wanted))
        if length + wanted > context:
            if length >= context:
                answer = ""
                remedy = "shorten the prompt"
                field = field_of(prompt)
            else:
                answer = f" and the answer may take {wanted} more"
                remedy = "lower `max_tokens`"
                field = "max_tokens"
            other = "give fewer images" if request.images else "set `truncate_prompt_tokens` (for a table, --truncate)"
            message = (
                f"The prompt has {length} tokens{answer}, but the context holds {context}; {remedy}, {other}, or "
                "raise --max-model-len if the model allows."
            )
            raise BadRequest(message, field, "context_length_exceeded")
        if length > (most := self._facts.longest_prompt):
            message = f"The prompt has {length} tokens, and --max-input-tokens is {most}; shorten it, or raise that."
            raise BadRequest(message, field_of(prompt), "context_length_exceeded")
        if wanted > (most := self._facts.longest_answer):
            message = f"The answer may take {wanted} tokens, and --max-new-tokens is {most}; lower `max_tokens`."
            raise BadRequest(message, "max_tokens", "context_length_exceeded")
        return wanted

    def _banned_sequences(self, words: list[str]) -> tuple[list[int], ...]:
        spellings = {lead + word.lstrip() for word in words for lead in ("", " ")}
        banned = (self._tokenizer.encode(spelling, add_special_tokens=False) for spelling in sorted(spellings))
        return tuple(ids for ids in banned if ids and max(ids) < self._facts.vocabulary_size)

    def _params(self, request: Request, max_tokens: int, banned: tuple[list[int], ...]) -> SamplingParams:
        stopping = request.stopping
        logprobs = request.reporting.logprobs
        adapter = self._adapter(request.adapter)
        own_ends = frozenset() if stopping.ignore_eos else self._facts.end_tokens
        return SamplingParams(
            sampling=request.sampling,
            max_tokens=max_tokens,
            min_tokens=stopping.min_tokens,
            end_tokens=own_ends.union(stopping.stop_token_ids) if stopping.stop_token_ids else own_ends,
            banned_sequences=banned,
            logprobs=0 if logprobs is None and request.samples_per_prompt > request.n else logprobs,
            cache_salt=f"{adapter}:{request.cache_salt}",
            adapter=adapter,
            has_own_end_tokens=bool(stopping.stop_token_ids),
            virtual_tokens=len(self._virtual_tokens),
        )

    def _detokenizer(self, request: Request, prompt: Prompt) -> IncrementalDetokenizer:
        if request.is_constrained:
            return self._structure.detokenizer()
        continues = prompt.continue_final_message if isinstance(prompt, Chat) else bool(prompt)
        return IncrementalDetokenizer(
            self._vocabulary, request.reporting.skip_special_tokens, continues and self._facts.continues_prompt
        )

    def _answer(self, request: Request, prompt: Prompt, sequences: list[Sequence]) -> Answer:
        reporting = request.reporting
        first = sequences[0]
        if len(sequences) > request.n:
            sequences = sorted(sequences, key=_mean_logprob, reverse=True)[: request.n]
        text = None
        positions = None
        if reporting.echo or reporting.prompt_alternatives is not None:
            text, offsets = self._echo(request, prompt, first.own_prompt)
            if reporting.prompt_alternatives is not None:
                positions = self._positions(first.own_prompt, [None, *first.prompt_scores], offsets)
        return Answer(
            choices=[self._choice(request, prompt, sequence) for sequence in sequences],
            prompt_text=text if reporting.echo else None,
            prompt_token_ids=first.own_prompt if reporting.return_token_ids else None,
            prompt_logprobs=positions,
        )

    def _echo(self, request: Request, prompt: Prompt, tokens: list[int]) -> tuple[str, list[int]]:
        """Return the prompt's text, and where each of its tokens starts."""
        verbatim = isinstance(prompt, str) and not request.encoding.truncate_prompt_tokens
        skip_special = request.reporting.skip_special_tokens and not verbatim
        detokenizer = IncrementalDetokenizer(self._vocabulary, skip_special, mid_text=False)
        offsets = _detokenize(detokenizer, tokens)
        text = str(prompt) if verbatim else detokenizer.text
        added = max(0, detokenizer.text.rfind(text))  # The tokenizer may have put a beginning token before it.
        return text, [min(max(0, offset - added), len(text)) for offset in offsets]

    def _choice(self, request: Request, prompt: Prompt, sequence: Sequence) -> Choice:
        assert sequence.finish_reason
        stopping = request.stopping
        ending = sequence.stopped_by
        drops_last = isinstance(ending, int) and not stopping.include_stop_str_in_output
        tokens = sequence.tokens[:-1] if drops_last else sequence.tokens
        detokenizer = self._detokenizer(request, prompt)
        thinking, start, function = self._structure.parts(request, prompt, sequence.own_prompt, tokens)
        offsets = [0] * start + _detokenize(detokenizer, tokens[start:])
        text = detokenizer.text
        if isinstance(ending, str) and isinstance(sequence.find_stop, StopChecker):
            text = sequence.find_stop.text_before + (ending if stopping.include_stop_str_in_output else "")
        reasoning = None
        calls = None
        if thinking is not None:
            reasoning = self._vocabulary.text(thinking, request.reporting.skip_special_tokens, True).strip() or None
            text = text if request.is_constrained else text.lstrip()
        if request.is_constrained and sequence.finish_reason == "stop":
            text, calls = self._structure.finished(request, text, function)
        offsets = [min(offset, len(text)) for offset in offsets]
        if drops_last:
            offsets.append(len(text))
        scored = request.reporting.logprobs is not None
        return Choice(
            text=text,
            finish_reason="tool_calls" if calls else sequence.finish_reason,
            token_count=len(sequence.tokens),
            stop_reason=ending if isinstance(ending, str) or ending in stopping.stop_token_ids else None,
            token_ids=sequence.tokens if request.reporting.return_token_ids else None,
            logprobs=self._positions(sequence.tokens, [*sequence.scores], offsets) if scored else None,
            reasoning=reasoning,
            reasoning_tokens=start,
            tool_calls=calls or None,
        )

    def _positions(self, tokens: list[int], scores: list[Score | None], offsets: list[int]) -> list[Position]:
        positions = []
        for token, score, offset in zip(tokens, scores, offsets, strict=True):
            logprob, rank, others = score or (None, 0, [])
            alternatives = [self._token(*other, place + 1) for place, other in enumerate(others)]
            positions.append(Position(self._token(token, logprob, rank), alternatives, offset))
        return positions

    def _token(self, token: int, logprob: float | None, rank: int) -> Token:
        logprob = None if logprob is None else max(logprob, LOWEST_LOGPROB)
        return Token(
            id=token,
            text=self._vocabulary.piece(token),
            logprob=logprob,
            rank=rank,
            partial_bytes=self._vocabulary.partial_bytes(token),
        )


def _detokenize(detokenizer: IncrementalDetokenizer, tokens: list[int]) -> list[int]:
    """Append the tokens, and return where each starts in the text."""
    offsets = []
    for token in tokens:
        offsets.append(len(detokenizer.whole_characters))
        detokenizer.append(token)
    return offsets


def _mean_logprob(sequence: Sequence) -> float:
    return sum(score.logprob for score in sequence.scores) / max(1, len(sequence.scores))
