"""A small model guesses. Its cache has the same blocks as the large one's, and is filled only when it is needed."""

from warmbatch_worker.engines.planned.backend import Backend
from warmbatch_worker.engines.planned.scheduler import Sequence
from warmbatch_worker.engines.planned.speculation.costs import Costs
from warmbatch_worker.engines.planned.speculation.drafter import Chance, Drafts, Lengths
from warmbatch_worker.engines.planned.step import Span, Step
from warmbatch_worker.engines.sampler import draw_of

_HOPE = 0.7
_IDLE_STEPS = 100  # So many without a draft count as one right guess, so that it tries again.


class DraftModel:
    costs: Costs

    def __init__(self, backend: Backend, token_budget: int) -> None:
        self._backend, self._token_budget = backend, token_budget
        self._chance, self._idle_steps = Chance(_HOPE), 0
        self._computed: Lengths = {}
        self._drafts: Drafts = {}

    def chances(self, rooms: Lengths) -> dict[Sequence, list[float]]:
        self._computed = {sequence: self._computed.get(sequence, 0) for sequence in rooms}
        return {sequence: [self._chance.value**at for at in range(1, room + 1)] for sequence, room in rooms.items()}

    def seconds(self, lengths: Lengths) -> float:
        rounds = (sum(length > at for length in lengths.values()) for at in range(max(lengths.values())))
        per_token = self.costs.seconds[-1] / self.costs.sizes[-1]
        # Catching up is paid once, and serves for the steps that an answer probably has left.
        behind = sum((each.known - self._computed[each] - 1) / _steps_left(each) for each in lengths)
        return sum(map(self.costs.of, rounds)) + behind * per_token

    def draft(self, lengths: Lengths) -> Drafts:
        self._catch_up(list(lengths))
        drafts: Drafts = {sequence: [] for sequence in lengths}
        for at in range(max(lengths.values())):
            going, step = [sequence for sequence, length in lengths.items() if length > at], Step()
            for sequence in going:
                self._add(step, sequence, drafts[sequence][-1:] or self._unseen(sequence))
                step.outputs.append(len(step.tokens) - 1)
            self._backend.forward(step)
            # With the row's own random number, two models that think alike draw alike.
            draws = [draw_of(sequence.sample, ahead=at) for sequence in going]
            for sequence, token in zip(going, self._backend.pick(list(range(len(going))), draws), strict=True):
                drafts[sequence].append(token)
        self._drafts = drafts
        return drafts

    def learn(self, taken: Drafts) -> None:
        self._idle_steps += not self._drafts
        if self._idle_steps >= _IDLE_STEPS and self._chance.value < _HOPE:
            self._idle_steps = 0
            self._chance.note(True)
        for sequence, drafted in self._drafts.items():
            for guessed, token in zip(drafted, taken[sequence], strict=False):
                self._chance.note(guessed == token)
            self._computed[sequence] = min(self._computed[sequence], sequence.known - 1)
        self._drafts = {}

    def warm_up(self) -> None:
        self.costs = Costs.measure(self._backend, self._token_budget)

    def clear(self) -> None:
        self._backend.clear()
        self._computed, self._drafts = {}, {}

    def _catch_up(self, sequences: list[Sequence]) -> None:
        """Until the rest of all of them fits into one step."""
        for sequence in sequences:
            while len(unseen := self._unseen(sequence)) > max(1, self._token_budget // len(sequences)):
                self._add(step := Step(outputs=[0]), sequence, unseen[:-1][: self._token_budget])
                self._backend.forward(step)

    def _unseen(self, sequence: Sequence) -> list[int]:
        return sequence.tokens(self._computed[sequence], sequence.known)

    def _add(self, step: Step, sequence: Sequence, tokens: list[int]) -> None:
        step.tokens.extend(tokens)
        step.spans.append(Span(self._computed[sequence], len(tokens), sequence.blocks))
        self._computed[sequence] += len(tokens)


def _steps_left(sequence: Sequence) -> float:
    so_far = len(sequence.sample.tokens)
    return max(1, min(sequence.sample.rules.max_tokens - so_far, max(so_far, 64)) / 2)
