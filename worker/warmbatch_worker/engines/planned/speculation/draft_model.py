"""Drafts with a small model. Its cache has the same blocks as the large one's, and is filled only when needed."""

from warmbatch_worker.engines.planned.backend import ModelBackend
from warmbatch_worker.engines.planned.scheduler import SequenceState
from warmbatch_worker.engines.planned.speculation.costs import StepCosts
from warmbatch_worker.engines.planned.speculation.drafter import AcceptanceRate, Drafts, Lengths
from warmbatch_worker.engines.planned.step import Span, Step
from warmbatch_worker.engines.sampler import sampling_args

_INITIAL_RATE = 0.7
_IDLE_STEPS = 100  # So many steps without a draft count as one accepted token, so that it tries again.


class DraftModel:
    costs: StepCosts
    needs_all_blocks = True

    def __init__(self, backend: ModelBackend, token_budget: int) -> None:
        self._backend = backend
        self._token_budget = token_budget
        self._rate = AcceptanceRate(_INITIAL_RATE)
        self._idle_steps = 0
        self._num_computed: Lengths = {}
        self._drafts: Drafts = {}

    def acceptance_rates(self, max_lengths: Lengths) -> dict[SequenceState, list[float]]:
        self._num_computed = {state: self._num_computed.get(state, 0) for state in max_lengths}
        return {
            state: [self._rate.value**at for at in range(1, max_length + 1)]
            for state, max_length in max_lengths.items()
        }

    def seconds(self, lengths: Lengths) -> float:
        step_sizes = (sum(length > at for length in lengths.values()) for at in range(max(lengths.values())))
        per_token = self.costs.seconds[-1] / self.costs.sizes[-1]
        # Catching up is paid once, and serves for the steps that an answer probably has left.
        behind = sum((each.num_tokens - self._num_computed[each] - 1) / _steps_left(each) for each in lengths)
        return sum(map(self.costs.of, step_sizes)) + behind * per_token

    def draft(self, lengths: Lengths) -> Drafts:
        self._catch_up(list(lengths))
        drafts: Drafts = {state: [] for state in lengths}
        for at in range(max(lengths.values())):
            active = [state for state, length in lengths.items() if length > at]
            step = Step()
            for state in active:
                self._add(step, state, drafts[state][-1:] or self._unseen(state))
                step.outputs.append(len(step.tokens) - 1)
            self._backend.forward(step)
            # With the row's own random number, two models with like logits sample the same token.
            row_args = [sampling_args(state.sequence, ahead=at) for state in active]
            tokens = self._backend.sampler.draw(self._backend.logits(list(range(len(active)))), row_args)
            for state, token in zip(active, tokens, strict=True):
                drafts[state].append(token)
        self._drafts = drafts
        return drafts

    def record_accepted(self, accepted: Drafts) -> None:
        if not self._drafts:
            self._idle_steps += 1
        if self._idle_steps >= _IDLE_STEPS and self._rate.value < _INITIAL_RATE:
            self._idle_steps = 0
            self._rate.record(True)
        for state, drafted in self._drafts.items():
            for drafted_token, token in zip(drafted, accepted[state], strict=False):
                self._rate.record(drafted_token == token)
            self._num_computed[state] = min(self._num_computed[state], state.num_tokens - 1)
        self._drafts = {}

    def warm_up(self) -> None:
        self.costs = StepCosts.measure(self._backend, self._token_budget)

    def clear(self) -> None:
        self._backend.clear()
        self._num_computed = {}
        self._drafts = {}

    def _catch_up(self, states: list[SequenceState]) -> None:
        """Compute the sequences' earlier tokens, until what is left of all of them fits into one step."""
        for state in states:
            while len(unseen := self._unseen(state)) > max(1, self._token_budget // len(states)):
                step = Step(outputs=[0])
                self._add(step, state, unseen[:-1][: self._token_budget])
                self._backend.forward(step)

    def _unseen(self, state: SequenceState) -> list[int]:
        return state.tokens(self._num_computed[state], state.num_tokens)

    def _add(self, step: Step, state: SequenceState, tokens: list[int]) -> None:
        step.tokens.extend(tokens)
        step.spans.append(Span(self._num_computed[state], len(tokens), state.blocks))
        self._num_computed[state] += len(tokens)


def _steps_left(state: SequenceState) -> float:
    """Estimate how many more steps the sequence will run."""
    so_far = len(state.sequence.tokens)
    return max(1, min(state.sequence.params.max_tokens - so_far, max(so_far, 64)) / 2)
