"""Counts a job's tokens and finds the rows that would fail, with the model's tokenizer alone."""

import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import xxhash

from warmbatch.formats.row import Row
from warmbatch.formats.table.prompt_spec import PromptSpec
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.records import TokenLimits
from warmbatch.jobs.runner.requests import request_digest, request_of
from warmbatch.storage.sorter import disk_sorter
from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.engines.prompt_images import FIRST_IMAGE_KEY
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Request
from warmbatch_worker.result import Failure
from warmbatch_worker.text.base import Processor

_EXAMPLES = 3
_SALT_BYTES = 8
_TOKEN_BYTES = 4


@dataclass
class TokenCount:
    rows: int = 0
    samples: int = 0  # Of the rows that do not fail.
    truncated: int = 0
    reused: int = 0
    failures: ResultSummary = field(default_factory=ResultSummary)
    prompt_tokens: int = 0  # As `usage` counts them: once, however many samples a prompt has.
    unshared_tokens: int = 0  # Once for each sample.
    computed_tokens: int = 0
    max_output_tokens: int = 0
    certain_output_tokens: int = 0  # Of rows that go on past their end token.
    open_rows: int = 0  # The others.
    examples: list[tuple[int, list[int]]] = field(default_factory=list)  # A row's line, and its prompt.


@dataclass(frozen=True, kw_only=True)
class TokenCounter:
    """Takes rows through the same steps as a worker does, up to the engine."""

    prompt_spec: PromptSpec | None
    limits: TokenLimits
    processor: Processor
    check: Callable[[Sequence], None]  # It raises `BadRequest` for what the engine would refuse.
    engine: str
    today: float

    def count(self, rows: Iterable[Row], is_reused: Callable[[Row], bool]) -> TokenCount:
        """Count the rows, and the tokens of those that will not be reused."""
        count = TokenCount()
        with disk_sorter() as prompts:
            for row in rows:
                count.rows += 1
                if row.failure:
                    count.failures.count(row, row.failure)
                    continue
                if is_reused(row):
                    count.reused += 1
                    continue
                try:
                    request, sequences, is_truncated = self._sequences(row)
                except BadRequest as error:
                    count.failures.count(row, Failure.of(error))
                    continue
                _add_row(count, row, sequences, is_truncated)
                count.prompt_tokens += sum(len(each.own_prompt) for each in sequences if each.counts_prompt)
                if self.engine == "padded":  # It shares nothing, but equal rows are run once.
                    prompts.add(request_digest(request), sum(len(each.prompt) for each in sequences))
                    continue
                for sequence in sequences:
                    if sequence.sample_index == 0:
                        prompts.add(_key(sequence, row.index), 0)
            if self.engine == "padded":
                count.computed_tokens = sum(next(equal)[1] for _, equal in groupby(prompts, lambda each: each[0]))
            else:
                keys = (key for key, _, _ in prompts)
                count.computed_tokens = sum(_new_tokens(keys, only_whole=self.engine == "encoder"))
        return count

    def _sequences(self, row: Row) -> tuple[Request, list[Sequence], bool]:
        """Return the row's request, its samples, and whether its text is truncated."""
        fits = partial(self.processor.fits, today=self.today)
        request, has_truncated_cell = request_of(row, self.prompt_spec, self.limits, fits)
        sequences = self.processor.to_sequences(request, self.today)
        for sequence in sequences:
            self.check(sequence)
        return request, sequences, has_truncated_cell or any(sequence.is_truncated for sequence in sequences)


def _add_row(count: TokenCount, row: Row, sequences: list[Sequence], is_truncated: bool) -> None:
    if is_truncated:
        count.truncated += 1
    if len(count.examples) < _EXAMPLES:
        first = sequences[0]
        count.examples.append((row.line, first.images.short_prompt if first.images else first.own_prompt))
    count.samples += sum(not sequence.scores_choice for sequence in sequences)
    token_limit = sum(sequence.params.max_tokens for sequence in sequences)
    count.max_output_tokens += token_limit
    if sequences[0].params.end_tokens:
        count.open_rows += 1
    else:
        count.certain_output_tokens += token_limit
    count.unshared_tokens += sum(len(sequence.prompt) for sequence in sequences)


def _key(sequence: Sequence, row: int) -> bytes:
    """Return a key that sorts as the prompt's tokens do. A prompt that is itself scored shares nothing."""
    is_shared = sequence.prompt_logprobs is None or sequence.scores_choice
    salt = sequence.params.cache_salt if is_shared else f"\0{row}"
    tokens = [token % FIRST_IMAGE_KEY for token in sequence.prefix_key] if sequence.images else sequence.prompt
    return xxhash.xxh3_64_digest(salt.encode()) + struct.pack(f">{len(tokens)}I", *tokens)


def _new_tokens(keys: Iterable[bytes], only_whole: bool) -> Iterator[int]:
    """Yield for each prompt, in sorted order, how many tokens it does not share with the one before."""
    last = b""
    for key in keys:
        size = min(len(key), len(last))
        differing = int.from_bytes(key[:size]) ^ int.from_bytes(last[:size])
        common = 0 if only_whole and key != last else size - (differing.bit_length() + 7) // 8
        yield (len(key) - _SALT_BYTES) // _TOKEN_BYTES - max(0, common - _SALT_BYTES) // _TOKEN_BYTES
        last = key
