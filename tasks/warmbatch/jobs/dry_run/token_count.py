"""What a job would come to, counted with the model's tokenizer alone."""

import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import xxhash

from warmbatch.formats.row import Row
from warmbatch.formats.table.prompt_spec import PromptSpec
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.records import TokenLimits
from warmbatch.jobs.runner.requests import request_of
from warmbatch.storage.sorter import disk_sorter
from warmbatch_worker.engines.base import Sample
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.result import Failure
from warmbatch_worker.worker import Codec

_EXAMPLES = 3
_SALT_BYTES, _TOKEN_BYTES = 8, 4


@dataclass
class Forecast:
    rows: int = 0
    truncated: int = 0
    failures: ResultSummary = field(default_factory=ResultSummary)
    prompt_tokens: int = 0  # As `usage` counts them: once, however many samples a prompt has.
    unshared_tokens: int = 0  # Once for each sample.
    computed_tokens: int = 0
    most_output_tokens: int = 0
    certain_output_tokens: int = 0  # Of rows that go on past their end token.
    open_rows: int = 0  # The others.
    examples: list[tuple[int, list[int]]] = field(default_factory=list)  # A row's line, and its prompt.


def forecast(
    rows: Iterable[Row],
    question: PromptSpec | None,
    limits: TokenLimits,
    codec: Codec,
    check: Callable[[Sample], None],
    engine: str,
    today: float,
) -> Forecast:
    found = Forecast()
    with disk_sorter() as prompts:
        for row in rows:
            found.rows += 1
            if isinstance(samples := _samples(row, question, limits, codec, check, today, found), Failure):
                found.failures.count(row, samples)
                continue
            if len(found.examples) < _EXAMPLES:
                found.examples.append((row.line, samples[0].own_prompt))
            most = sum(sample.rules.max_tokens for sample in samples)
            found.most_output_tokens += most
            found.certain_output_tokens += 0 if samples[0].rules.end_tokens else most
            found.open_rows += bool(samples[0].rules.end_tokens)
            found.unshared_tokens += sum(len(sample.prompt) for sample in samples)
            for sample in (sample for sample in samples if sample.turn == 0):
                found.prompt_tokens += len(sample.own_prompt)
                prompts.add(_key(sample, row.index), 0)
        shared = _shared((key for key, _, _ in prompts), only_whole=engine == "encoder")
        found.computed_tokens = found.unshared_tokens if engine == "padded" else sum(shared)
    return found


def _samples(
    row: Row,
    question: PromptSpec | None,
    limits: TokenLimits,
    codec: Codec,
    check: Callable[[Sample], None],
    today: float,
    found: Forecast,
) -> list[Sample] | Failure:
    if row.failure:
        return row.failure
    request, is_shortened = request_of(row, question, limits, partial(codec.fits, today=today))
    try:
        samples = codec.samples(request, today)
        for sample in samples:
            check(sample)
    except BadRequest as error:
        return Failure.of(error)
    found.truncated += is_shortened or any(sample.is_truncated for sample in samples)
    return samples


def _key(sample: Sample, row: int) -> bytes:
    """It sorts as the tokens do. A prompt that is scored shares nothing."""
    salt = sample.rules.cache_salt if sample.prompt_logprobs is None else f"\0{row}"
    return xxhash.xxh3_64_digest(salt.encode()) + struct.pack(f">{len(sample.prompt)}I", *sample.prompt)


def _shared(keys: Iterable[bytes], only_whole: bool) -> Iterator[int]:
    """For each prompt, the tokens that the one before it does not begin with."""
    last = b""
    for key in keys:
        size = min(len(key), len(last))
        differing = int.from_bytes(key[:size]) ^ int.from_bytes(last[:size])
        common = 0 if only_whole and key != last else size - (differing.bit_length() + 7) // 8
        yield (len(key) - _SALT_BYTES) // _TOKEN_BYTES - max(0, common - _SALT_BYTES) // _TOKEN_BYTES
        last = key
