"""Runs the prompts that FP8 is measured on, and checks a converted model against the original's answers."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from warmbatch_worker.engines.base import Engine, SamplingParams, Score, Sequence
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.loading.quantization.calibration_prompts import PROMPTS
from warmbatch_worker.options import option_name
from warmbatch_worker.record import Record
from warmbatch_worker.request import Chat, Encoding, Request, Sampling, Stopping
from warmbatch_worker.text.base import Processor

ANSWER_TOKENS = 32
_HELD_OUT_EVERY = 4
_MAX_HELD_OUT = 32
_REFERENCE = "reference.json"
_GREEDY = Sampling(temperature=0.0)


class _Reference(Record, frozen=True):
    """The original's greedy answer to a prompt that was not measured."""

    prompt: list[int]
    answer: list[int]


def calibration_requests(own: Collection[Request], has_chat_template: bool) -> list[Request]:
    """Return a request for each prompt, cut to fit and with a short greedy answer."""
    if not own:
        chats = (Chat([{"role": "user", "content": text}]) if has_chat_template else text for text in PROMPTS)
        own = [
            Request([prompt], seed=0, encoding=Encoding(add_special_tokens=not has_chat_template)) for prompt in chats
        ]
    stopping = Stopping(ANSWER_TOKENS, shrink_to_fit=True)
    return [
        Request(
            [prompt],
            seed=0,
            sampling=_GREEDY,
            stopping=stopping,
            encoding=replace(request.encoding, truncate_prompt_tokens=-1, truncation_side="left"),
        )
        for request in own
        for prompt in request.prompts
    ]


def split_sequences(requests: list[Request], processor: Processor) -> tuple[list[Sequence], list[Sequence]]:
    """Return the sequences to measure, and those that are held out for the check."""
    try:
        sequences = [sequence for request in requests for sequence in processor.to_sequences(request, today=0.0)]
    except BadRequest as error:
        raise Refused(f"A row of {option_name('calibration_data')} does not suit the model: {error}") from error
    distinct = list({tuple(sequence.prompt): sequence for sequence in sequences}.values())
    held_out = distinct[1::_HELD_OUT_EVERY][:_MAX_HELD_OUT]
    if not held_out:
        raise Refused("--calibration-data needs two different prompts or more, since some are held out; add some.")
    return [sequence for sequence in distinct if sequence not in held_out], held_out


def run_to_end(engine: Engine, sequences: list[Sequence]) -> None:
    engine.add(sequences)
    left = len(sequences)
    while left:
        left -= len(engine.step())


def write_reference(folder: Path, sequences: list[Sequence]) -> None:
    (folder / _REFERENCE).write_bytes(msgspec.json.encode([_Reference(each.prompt, each.tokens) for each in sequences]))


def agreement(engine: Engine, folder: Path) -> float:
    """Return the share of the original's tokens that this model picks too, when it is given those before them."""
    references = msgspec.json.decode((folder / _REFERENCE).read_bytes(), type=list[_Reference])
    sequences = [
        _TeacherForced(each.prompt, SamplingParams(_GREEDY, len(each.answer)), 0, original=each.answer)
        for each in references
    ]
    run_to_end(engine, list(sequences))
    return sum(sequence.agreed for sequence in sequences) / sum(len(sequence.original) for sequence in sequences)


@dataclass(eq=False, kw_only=True)
class _TeacherForced(Sequence):
    """Goes on with the original's tokens, and counts how often the model picked the same one."""

    original: list[int]
    agreed: int = 0

    def append(self, token: int, score: Score | None = None) -> None:
        wanted = self.original[len(self.tokens)]
        self.agreed += token == wanted
        super().append(wanted)
