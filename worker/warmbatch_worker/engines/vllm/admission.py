"""Decides which sequences vLLM may run together.

While any row is constrained, vllm-gaudi puts a step's logits in one order and the rows' sampling settings in another,
so a row may be sampled with its neighbour's temperature and seed. There, constrained rows must be greedy, and run only
beside rows that sample alike.
"""

from collections.abc import Iterable

from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.request import Sampling


class Admission:
    def __init__(self, *, mixes_up_rows: bool) -> None:
        self._mixes_up_rows = mixes_up_rows
        self.waiting: list[Sequence] = []
        self._running: dict[Sequence, bool] = {}  # The value says whether the sequence is constrained.

    def admit(self) -> list[Sequence]:
        """Return the waiting sequences that may start now, in their order."""
        if not self.waiting:
            return []
        is_constrained = any(self._running.values())
        kinds = _first_two_kinds(sequence.params.sampling for sequence in self._running)
        admitted = []
        held = []
        for sequence in self.waiting:
            with_it = _first_two_kinds([*kinds, sequence.params.sampling])
            if self._mixes_up_rows and (is_constrained or sequence.grammar_state) and len(with_it) > 1:
                held.append(sequence)
                continue
            admitted.append(sequence)
            self._running[sequence] = bool(sequence.grammar_state)
            kinds = with_it
            is_constrained = is_constrained or bool(sequence.grammar_state)
        self.waiting = held
        return admitted

    def remove(self, sequences: set[Sequence]) -> None:
        self.waiting = [sequence for sequence in self.waiting if sequence not in sequences]
        for sequence in sequences:
            self._running.pop(sequence, None)


def _first_two_kinds(samplings: Iterable[Sampling]) -> list[Sampling]:
    kinds: list[Sampling] = []
    for sampling in samplings:
        if sampling not in kinds:
            kinds.append(sampling)
        if len(kinds) == 2:
            break
    return kinds
