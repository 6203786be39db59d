"""The lengths of the five workloads' prompts and answers, from their files or drawn from their distributions."""

import random
from pathlib import Path
from typing import NamedTuple

import numpy

from common import workloads


class RowLengths(NamedTuple):
    prompt: int
    answer: int


class _Distribution(NamedTuple):
    prompts: int
    samples: int
    quantiles: tuple[int, ...]  # Of the prompts' tokens, at `_SHARES`.
    answer: int | None  # None for the ragged answers of `mixed`.


_SHARES = 0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1

# These were measured with the tokenizer and chat template of `workloads.MODEL`.
_DISTRIBUTIONS = {
    "mixed": _Distribution(175, 1, (36, 41, 44, 46, 51, 57, 65, 77, 98, 138, 185, 363, 1350), None),
    "fewshot": _Distribution(
        128, 1, (1032, 1052, 1083, 1124, 1138, 1334, 1480, 1509, 1536, 1554, 1570, 1599, 1620), 64
    ),
    "samples": _Distribution(24, 8, (60, 68, 76, 81, 86, 88, 90, 91, 95, 115, 126, 133, 134), 96),
    "documents": _Distribution(
        48, 1, (1146, 1147, 1160, 1217, 1224, 1234, 1243, 1307, 1307, 1403, 1404, 1404, 1404), 48
    ),
    "classify": _Distribution(300, 1, (59, 64, 66, 68, 71, 78, 90, 102, 115, 131, 143, 176, 183), 64),
}


def drawn_lengths() -> dict[str, list[RowLengths]]:
    """Return seeded rows whose lengths have each workload's quantiles."""
    return {name: _draw(distribution) for name, distribution in _DISTRIBUTIONS.items()}


def real_lengths(data: Path) -> dict[str, list[RowLengths]]:
    """Return the rows that `workloads.py` makes of the data. This needs the tokenizer of `workloads.MODEL`."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(workloads.MODEL)

    def rows_of(body: dict) -> list[RowLengths]:
        prompt = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)
        return [RowLengths(len(prompt), body["max_tokens"])] * body.get("n", 1)

    return {name: [row for body in make(data) for row in rows_of(body)] for name, make in workloads.ALL.items()}


def _draw(distribution: _Distribution) -> list[RowLengths]:
    stream = random.Random(0)
    lengths = numpy.interp(numpy.linspace(0, 1, distribution.prompts), _SHARES, distribution.quantiles)
    prompts = [round(length) for length in lengths]
    stream.shuffle(prompts)
    rows = [RowLengths(prompt, distribution.answer or workloads.ragged_answer(stream)) for prompt in prompts]
    return [row for row in rows for _ in range(distribution.samples)]
