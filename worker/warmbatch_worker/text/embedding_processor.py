"""The processor of an embedding model."""

from functools import lru_cache
from typing import Any

import numpy as np

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Embedding, Encoding, Prompt, Request, Sampling
from warmbatch_worker.result import Answer, RequestResult, Success
from warmbatch_worker.text.control_tokens import SEPARATOR
from warmbatch_worker.text.tokenizing import TextTokenizer, cut


class EmbeddingProcessor:
    has_reasoning = False

    def __init__(self, tokenizer: Any, resolved: ResolvedConfig, vocabulary_size: int) -> None:
        assert resolved.embedding
        self._text = TextTokenizer(tokenizer)
        self._layout = resolved.embedding
        self._context = resolved.context
        self._vocabulary_size = vocabulary_size
        self.dimensions = min(self._layout.dimensions, self._layout.default_dimensions or self._layout.dimensions)
        self._params = lru_cache(256)(self._params_after)

    def to_sequences(self, request: Request, today: float) -> list[Sequence]:
        if (options := request.embedding) is None:
            message = "This model makes embeddings and generates no text; use /v1/embeddings or --embed."
            raise BadRequest(message, "url", "unsupported_value")
        if (options.dimensions or 0) > self._layout.dimensions:
            message = f"`dimensions` is {options.dimensions}, and the model's vectors have {self._layout.dimensions}."
            raise BadRequest(message, "dimensions")
        prefix = self._prefix(options)
        return [
            self._sequence(prompt, prefix, options, request.encoding, request.cache_salt) for prompt in request.prompts
        ]

    def fits(self, request: Request, today: float) -> bool:
        return True  # It cuts by tokens, which needs no trials.

    def to_result(self, request: Request, sequences: list[Sequence]) -> RequestResult:
        assert request.embedding
        dimensions = request.embedding.dimensions or self.dimensions
        return Success(
            answers=[Answer([], embedding=self._shortened(sequence.embedding, dimensions)) for sequence in sequences],
            prompt_tokens=sum(len(sequence.prompt) for sequence in sequences),
            completion_tokens=0,
            prompt_computed=sum(sequence.prompt_computed for sequence in sequences),
            first_token_seconds=0.0,
            truncated=any(sequence.is_truncated for sequence in sequences),
        )

    def _prefix(self, options: Embedding) -> str:
        """Return the text that goes before each input. Only the model's own prompts may hold control tokens."""
        prompts = self._layout.prompts
        name = options.prompt_name
        if name is not None and name not in prompts:
            known = f"it has {', '.join(prompts)}" if prompts else "it has none, so give the text as `prompt_prefix`"
            raise BadRequest(f"The model has no prompt named {name!r}; {known}.", "prompt_name")
        if options.prompt_prefix is not None:
            return self._escaped(options.prompt_prefix)
        return self._cased(prompts.get(name or self._layout.default_prompt or "", ""))

    def _sequence(
        self, prompt: Prompt, prefix: str, options: Embedding, encoding: Encoding, cache_salt: str
    ) -> Sequence:
        before: list[int] = []
        after: list[int] = []
        if isinstance(prompt, str) and encoding.add_special_tokens:
            before = self._text.before
            after = self._text.after
        requested = encoding.truncate_prompt_tokens
        side = encoding.truncation_side
        limit = self._context if requested is None or requested == -1 else min(requested, self._context)
        room = limit - len(before) - len(after)
        if room < 1:
            raise BadRequest(f"{limit} tokens leave no room for text; allow more.", "truncate_prompt_tokens")
        if isinstance(prompt, str):
            # One token more than fits tells whether the text is cut.
            own = self._text.encode_end(prefix + SEPARATOR + self._escaped(prompt), room + 1, side, "input")
        else:  # Token ids are taken as they are.
            assert isinstance(prompt, list)
            if options.prompt_name or options.prompt_prefix or max(prompt) >= self._vocabulary_size:
                raise BadRequest(f"Token ids take no prompt, and end at {self._vocabulary_size - 1}.", "input")
            own = prompt
            prefix = ""
        if requested is None and len(own) > room:
            message = (
                f"The text has more than {limit:,} tokens, which is all that fit; shorten it, or cut it "
                "with --truncate COLUMN or `truncate_prompt_tokens`."
            )
            raise BadRequest(message, "input", "context_length_exceeded")
        tokens = [*before, *cut(own, room, side), *after]
        params = self._params(prefix, len(before), cache_salt)
        if len(tokens) <= params.unpooled:
            raise BadRequest("The text has no tokens; give it some words.", "input")
        return Sequence(prompt=tokens, params=params, seed=0, is_truncated=len(own) > room)

    def _params_after(self, prefix: str, marks: int, cache_salt: str) -> SamplingParams:
        unpooled = 0
        if prefix and not self._layout.pools_prompt:
            unpooled = marks + len(self._text.encode_end(prefix, self._context, "right", "prompt_prefix"))
        return SamplingParams(Sampling(), max_tokens=0, unpooled=unpooled, cache_salt=cache_salt)

    def _escaped(self, text: str) -> str:
        return self._text.controls.escape(self._cased(text))

    def _cased(self, text: str) -> str:
        return text.lower() if self._layout.lower_case else text

    def _shortened(self, packed: bytes, dimensions: int) -> bytes:
        if dimensions == self._layout.dimensions:
            return packed
        vector = np.frombuffer(packed, np.float32)[:dimensions]
        if self._layout.is_normalized:
            vector = vector / max(np.linalg.norm(vector), np.float32(1e-12))
        return vector.tobytes()
