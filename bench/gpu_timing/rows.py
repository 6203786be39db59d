"""The five workloads in invented words, with the lengths, prefixes, samples and schema that `workloads.py` gives."""

import random
from statistics import mean, median

from common import workloads
from counting.workload_lengths import drawn_lengths
from gpu_timing.vocabulary import TEMPLATE_TOKENS

# In tokens. With these, each workload has about as many distinct prompt tokens as docs/benchmarks.md reports.
_SYSTEM = 22  # What the real chat template puts before every prompt.
_CLASSIFY_INSTRUCTION = 26
_DOCUMENTS_INSTRUCTION = 190
_DOCUMENT_QUESTION = 8
_TEMPLATES = 4
_QUESTIONS_ON_A_DOCUMENT = 6
_SAMPLES = 8


class RowMaker:
    """Makes each workload `copies` times over. `shrink` divides the number of rows and every length."""

    def __init__(self, words: list[str], seed: int, copies: int, shrink: int) -> None:
        self._words = words
        self._stream = random.Random(seed)
        self._copies = copies
        self._shrink = shrink
        self._lengths = drawn_lengths()
        self._system = self._text(_SYSTEM)

    def mixed(self) -> list[dict]:
        lengths = self._scaled(self._own_lengths("mixed"))
        return [self._chat(self._text(length), workloads.ragged_answer(self._stream)) for length in lengths]

    def fewshot(self) -> list[dict]:
        """The templates are the same four however many rows there are. The questions are like those of `samples`."""
        questions = self._own_lengths("samples")
        lengths = self._own_lengths("fewshot")
        groups = _group_medians(lengths, len(lengths) // _TEMPLATES)
        templates = [self._text(length - round(mean(questions))) for length in groups]
        texts = [
            templates[at % _TEMPLATES] + self._text(self._stream.choice(questions))
            for at in range(len(self._scaled(lengths)))
        ]
        return [self._chat(text, self._answer("fewshot")) for text in texts]

    def samples(self) -> list[dict]:
        lengths = self._scaled(self._own_lengths("samples")[::_SAMPLES])
        return [
            self._chat(self._text(length), self._answer("samples"), temperature=0.8, top_p=0.95, n=_SAMPLES, seed=seed)
            for seed, length in enumerate(lengths)
        ]

    def documents(self) -> list[dict]:
        instruction = self._text(_DOCUMENTS_INSTRUCTION)
        texts = []
        for length in self._scaled(_group_medians(self._own_lengths("documents"), _QUESTIONS_ON_A_DOCUMENT)):
            document = self._text(length - _DOCUMENTS_INSTRUCTION - _DOCUMENT_QUESTION)
            texts += [instruction + document + self._text(_DOCUMENT_QUESTION) for _ in range(_QUESTIONS_ON_A_DOCUMENT)]
        self._stream.shuffle(texts)
        return [self._chat(text, self._answer("documents")) for text in texts]

    def classify(self) -> list[dict]:
        instruction = self._system + self._text(_CLASSIFY_INSTRUCTION)
        lengths = self._scaled(self._own_lengths("classify"))
        texts = [instruction + self._text(length - _CLASSIFY_INSTRUCTION) for length in lengths]
        constraint = {"ignore_eos": False, "structured_outputs": {"json": workloads.SCHEMA}}
        return [workloads.chat(text, self._answer("classify"), **constraint) for text in texts]

    def _own_lengths(self, workload: str) -> list[int]:
        return [row.prompt - _SYSTEM - TEMPLATE_TOKENS for row in self._lengths[workload]]

    def _answer(self, workload: str) -> int:
        return self._lengths[workload][0].answer

    def _scaled(self, lengths: list[int]) -> list[int]:
        return lengths[:: self._shrink] * self._copies

    def _text(self, tokens: int) -> str:
        return "".join(self._stream.choices(self._words, k=max(1, tokens // self._shrink)))

    def _chat(self, text: str, answer: int, **sampling: float) -> dict:
        return workloads.chat(self._system + text, max(1, answer // self._shrink), **sampling)


def _group_medians(lengths: list[int], group: int) -> list[int]:
    ordered = sorted(lengths)
    return [round(median(ordered[start : start + group])) for start in range(0, len(ordered), group)]
