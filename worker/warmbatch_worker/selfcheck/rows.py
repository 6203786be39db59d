"""The self-check's rows. They come in several batches, so that what one leaves behind shows in the next."""

from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

from msgspec import structs

from warmbatch_worker.engines.base import Engine, Sequence
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.loading.quantization.calibration_prompts import PROMPTS
from warmbatch_worker.options import option_name
from warmbatch_worker.request import Embedding, Encoding, Reporting, Request, Sampling, Stopping
from warmbatch_worker.text.base import Processor

ANSWER_TOKENS = 16
ALTERNATIVES = 5  # A row draws from this many of the likeliest tokens, and reports their log-probabilities.
_BLOCK = 128  # The longest block of any back end's KV cache.
_BUCKET = 256  # Gaudi's engines read the KV cache in buckets of this many tokens, by default.
_SHORT = 9
_LONG = 448  # CUDA's attention loads three blocks ahead, so a fault there shows only after more than those.
_CUT_TO_FIT = Encoding(truncate_prompt_tokens=-1, truncation_side="right")


@dataclass(frozen=True, kw_only=True)
class CheckRow:
    sequence: Sequence
    batch: int
    shares_prefix: bool = False
    is_in_full_batch: bool = False
    is_compared: bool = True  # The others only fill a batch.


@dataclass(frozen=True, kw_only=True)
class RowOptions:
    """What the worker's settings ask of the rows."""

    full_batch: int  # The rows of the last batch.
    has_buckets: bool = False
    has_long_rows: bool = False
    bucket_size: int | None = None
    forced_tokens: int = 0  # Every answer needs room for these too.
    is_search: bool = False  # A search draws nothing at random, and reports no log-probabilities.
    adapters: tuple[str, ...] = ()
    is_classifier: bool = False


class RowMaker:
    def __init__(self, tokenizer: Any, processor: Processor, engine: Engine, options: RowOptions) -> None:
        self._processor = processor
        self._engine = engine
        self._options = options
        self._adapters = cycle([*options.adapters, ""])
        texts = ("\n\n".join((PROMPTS[start:] + PROMPTS[:start])[:20]) for start in range(len(PROMPTS)))
        self._texts = cycle([tokenizer.encode(text[:2000]) for text in texts])

    def generation_batches(self) -> list[list[CheckRow]]:
        prefix = self._tokens(_BLOCK + 4)
        prefix_adapter = next(self._adapters)  # Rows share a prefix only if they share their adapter.

        def shared(batch: int, own: int) -> CheckRow:
            sequence = self._generating(prefix + self._tokens(own + 1)[1:], adapter=prefix_adapter)
            return CheckRow(sequence=sequence, batch=batch, shares_prefix=True)

        def row(batch: int, prompt: list[int], **options: Any) -> CheckRow:
            return CheckRow(sequence=self._generating(prompt, adapter=next(self._adapters), **options), batch=batch)

        crossing = _BLOCK - ANSWER_TOKENS // 2
        opening, *phrase = self._tokens(_SHORT)
        repeating = [opening, *phrase * _BLOCK][:crossing]  # It gives speculation something to draft.
        lone_prompt, lone_answer = self._across_a_bucket()
        return [
            [row(0, self._tokens(crossing)), row(0, self._tokens(_SHORT)), shared(0, 5), shared(0, 12)],
            # These have the same lengths, and so replay the same graphs.
            [row(1, repeating), row(1, self._tokens(_SHORT)), shared(1, 5), row(1, self._tokens(_BLOCK + 16))],
            [row(2, self._tokens(lone_prompt), answer=lone_answer)],
            # An engine may take another path when no row asks for log-probabilities.
            [row(3, self._tokens(length), is_scored=False) for length in (_SHORT, 3 * _SHORT)],
            self._full_batch(4),
            self._long_batch(5) if self._options.has_long_rows else [],
        ]

    def embedding_batches(self) -> list[list[CheckRow]]:
        batches = [
            [CheckRow(sequence=self._embedding(self._tokens(length)), batch=batch) for length in (40, 33, _SHORT)]
            for batch in range(2)
        ]
        # Equal texts need only one plain pass, and their salts keep the engine from computing them only once.
        texts = cycle([self._tokens(length) for length in (_SHORT, _SHORT + 1, _SHORT + 2)])
        full = (self._embedding(next(texts), salt=str(number)) for number in range(self._options.full_batch))
        return [*batches, [CheckRow(sequence=sequence, batch=2, is_in_full_batch=True) for sequence in full]]

    def _across_a_bucket(self) -> tuple[int, int]:
        """Return the lengths of a prompt, and of an answer that goes on into the KV cache's next bucket."""
        beyond = ANSWER_TOKENS // 2
        if size := self._options.bucket_size:  # `generate()` counts its padding too, so the answer must fill a bucket.
            return _SHORT, min(size, _BUCKET) + beyond
        return _BUCKET - beyond if self._options.has_buckets else _SHORT, ANSWER_TOKENS

    def _full_batch(self, batch: int) -> list[CheckRow]:
        rows = self._options.full_batch
        return [
            CheckRow(
                sequence=self._generating(
                    self._tokens(_SHORT), adapter=next(self._adapters), answer=ANSWER_TOKENS // 2, seed=number
                ),
                batch=batch,
                is_in_full_batch=True,
                is_compared=number in (0, rows - 1),
            )
            for number in range(rows)
        ]

    def _long_batch(self, batch: int) -> list[CheckRow]:
        """Return a row that shares nothing, and two that share nearly all."""
        alone, prefix = ((self._tokens(_LONG) + self._tokens(_LONG))[:_LONG] for _ in range(2))
        prompts = [alone, *(prefix + self._tokens(_SHORT)[1:] for _ in range(2))]
        return [
            CheckRow(sequence=self._generating(prompt, adapter=""), batch=batch, shares_prefix=prompt is not alone)
            for prompt in prompts
        ]

    def _tokens(self, count: int) -> list[int]:
        """Return the start of another text, with any token that the tokenizer puts first."""
        tokens: list[int] = next(self._texts)
        return tokens[:count]

    def _generating(
        self, prompt: list[int], *, adapter: str, answer: int = ANSWER_TOKENS, is_scored: bool = True, seed: int = 0
    ) -> Sequence:
        is_scored = is_scored and not self._options.is_search
        request = Request(
            [prompt],
            seed=seed,
            sampling=Sampling(top_k=ALTERNATIVES) if is_scored else Sampling(temperature=0.0),
            stopping=Stopping(answer + self._options.forced_tokens, shrink_to_fit=True, ignore_eos=True),
            encoding=_CUT_TO_FIT,
            reporting=Reporting(logprobs=ALTERNATIVES if is_scored else None),
            adapter=adapter,
        )
        sequence = self._fitted(request, prompt)
        sequence.params = replace(sequence.params, banned_sequences=())  # The worker's bad words would move the ranks.
        return sequence

    def _embedding(self, text: list[int], salt: str = "") -> Sequence:
        classifies = self._options.is_classifier
        embedding = None if classifies else Embedding()
        request = Request(
            [text], seed=0, cache_salt=salt, encoding=_CUT_TO_FIT, embedding=embedding, classifies=classifies
        )
        return self._fitted(request, text)

    def _fitted(self, request: Request, prompt: list[int]) -> Sequence:
        """Return the request's sequence. Its prompt is halved until the engine takes it."""
        try:
            (sequence,) = self._processor.to_sequences(structs.replace(request, prompts=[prompt]), today=0.0)
            self._engine.check(sequence)
        except BadRequest as error:
            if len(prompt) == 1:
                raise Refused(
                    f"The worker cannot run the shortest row of its self-check ({str(error).rstrip('.')}); raise "
                    f"{option_name('max_model_len')} or the limit that is named."
                ) from error
            return self._fitted(request, prompt[: len(prompt) // 2])
        return sequence
