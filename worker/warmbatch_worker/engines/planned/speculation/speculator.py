"""Decides whether drafting pays in this step, widens the step by the drafts, and keeps the accepted tokens."""

from collections.abc import Callable
from itertools import count

import torch

from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.engines.planned.backend import LOGIT_ROWS, ModelBackend
from warmbatch_worker.engines.planned.scheduler import Scheduler, SchedulerOutput, SequenceState
from warmbatch_worker.engines.planned.speculation.costs import StepCosts
from warmbatch_worker.engines.planned.speculation.drafter import Drafter, Drafts, Lengths
from warmbatch_worker.engines.planned.step import Step
from warmbatch_worker.engines.sampler import append_tokens, needs_logits, sampling_args

_MIN_SPEEDUP = 1.08  # Both the costs and the acceptance rates are estimates.


class Speculator:
    costs: StepCosts | None = None  # Until they are measured, nothing is drafted.

    def __init__(self, drafter: Drafter, max_draft_tokens: int) -> None:
        self.drafter = drafter
        self._max_draft_tokens = max_draft_tokens

    def warm_up(self, backend: ModelBackend, max_tokens: int) -> None:
        self.costs = StepCosts.measure(backend, max_tokens)
        self.drafter.warm_up()

    @torch.inference_mode()
    def run(
        self, backend: ModelBackend, scheduler: Scheduler, scheduled: SchedulerOutput, run_plainly: Callable[[], None]
    ) -> None:
        """Run the scheduled step with drafts, or call `run_plainly` if none would pay."""
        spare = min(scheduler.token_budget, LOGIT_ROWS) - len(scheduled.step.tokens) - len(scheduled.to_sample)
        if not (max_lengths := self._max_lengths(scheduler, scheduled, spare)):
            run_plainly()
            return
        before = {state: len(state.sequence.tokens) for state in max_lengths}
        if lengths := self._choose(max_lengths, len(scheduled.step.tokens), spare):
            _verify(backend, scheduled, self.drafter.draft(lengths))
        else:
            run_plainly()
        self.drafter.record_accepted({state: state.sequence.tokens[start:] for state, start in before.items()})

    def _max_lengths(self, scheduler: Scheduler, scheduled: SchedulerOutput, spare: int) -> Lengths:
        """Return how many tokens each sequence may draft.

        Drafts stay within the blocks that a sequence has, so they never cost another its place in the cache.
        """
        tokens = len(scheduled.step.tokens)
        if not tokens or spare <= 0 or scheduled.to_score or not self.costs:
            return {}
        most = min(spare, self._max_draft_tokens * len(scheduled.to_sample))
        if (tokens + most) / self.costs.of(tokens + most) < _MIN_SPEEDUP * tokens / self.costs.of(tokens):
            return {}  # The batch is full: it would not pay if every draft were accepted.
        with_span = {id(span.blocks) for span in scheduled.step.spans}
        max_lengths = {}
        for state in scheduler.running:
            if state.num_computed_tokens == state.num_tokens and id(state.blocks) in with_span:
                free_slots = len(state.blocks) * scheduler.cache.block_size - state.num_tokens
                max_lengths[state] = max(0, min(self._max_draft_tokens, free_slots, _tokens_left(state) - 1))
        return max_lengths

    def _choose(self, max_lengths: Lengths, tokens: int, spare: int) -> Lengths:
        """Return the drafts above a threshold of acceptance, at the threshold that gives the most tokens a second."""
        assert self.costs
        acceptance_rates = self.drafter.acceptance_rates(max_lengths)
        best: Lengths = {}
        best_throughput = _MIN_SPEEDUP * tokens / self.costs.of(tokens)
        for least in sorted({int(20 * rate) / 20 for own in acceptance_rates.values() for rate in own}, reverse=True):
            likely = {state: [rate for rate in own if rate >= least] for state, own in acceptance_rates.items()}
            lengths = {state: len(own) for state, own in likely.items() if own}
            if (added := sum(lengths.values())) > spare:
                break
            if lengths:
                seconds = self.costs.of(tokens + added) + self.drafter.seconds(lengths)
                if (throughput := (tokens + sum(map(sum, likely.values()))) / seconds) > best_throughput:
                    best = lengths
                    best_throughput = throughput
        return best


def _tokens_left(state: SequenceState) -> int:
    return state.sequence.params.max_tokens - len(state.sequence.tokens)


def _widened(step: Step, drafts: Drafts) -> tuple[Step, dict[Sequence, list[int]]]:
    """Return the step with the drafts added, and the outputs that follow each sequence's draft tokens.

    The step's old outputs keep their numbers.
    """
    owners = {id(state.blocks): state for state in drafts}
    wide = Step(copies=step.copies, pages=step.pages)
    moved: list[int] = []
    draft_places: dict[Sequence, range] = {}
    for span in step.spans:
        own = step.tokens[len(moved) : len(moved) + span.length]
        moved += range(len(wide.tokens), len(wide.tokens) + span.length)
        wide.tokens.extend(own)
        if state := owners.get(id(span.blocks)):
            draft_places[state.sequence] = range(len(wide.tokens), len(wide.tokens) + len(drafts[state]))
            wide.tokens.extend(drafts[state])
            span = span._replace(length=span.length + len(drafts[state]))
        wide.spans.append(span)
    wide.outputs.extend(moved[place] for place in step.outputs)
    for places in draft_places.values():
        wide.outputs.extend(places)
    numbers = count(len(step.outputs))
    return wide, {sequence: [next(numbers) for _ in places] for sequence, places in draft_places.items()}


def _verify(backend: ModelBackend, scheduled: SchedulerOutput, drafts: Drafts) -> None:
    """Run the widened step, and append each sequence's tokens up to its first draft token that is rejected."""
    step, further = _widened(scheduled.step, drafts)
    backend.forward(step)
    outputs = {sequence: [output, *further.get(sequence, [])] for sequence, output in scheduled.to_sample}
    append_next = _token_appender(backend, outputs)
    append_next(list(outputs), 0)
    for state, tokens in drafts.items():
        state.sequence.drafted += len(tokens)
    active = list(drafts)
    for at in count():
        active = [
            each for each in active if not each.sequence.finished and drafts[each][at:][:1] == each.sequence.tokens[-1:]
        ]
        if not active:
            return
        for state in active:
            state.num_computed_tokens += 1
            state.sequence.accepted += 1
        append_next([state.sequence for state in active], at + 1)


def _token_appender(backend: ModelBackend, outputs: dict[Sequence, list[int]]) -> Callable[[list[Sequence], int], None]:
    """Return a function that appends to each sequence its token from that many positions ahead.

    The output head is large, so it runs once for all positions.
    """
    places = [(sequence, ahead) for sequence, own in outputs.items() for ahead in range(len(own))]
    rows = {place: row for row, place in enumerate(places)}
    logits = backend.logits([outputs[sequence][ahead] for sequence, ahead in places])
    if any(needs_logits(sequence) or sequence.grammar_state for sequence in outputs):

        def sample_and_append(sequences: list[Sequence], ahead: int) -> None:
            owners = {rows[sequence, ahead]: sequence for sequence in sequences}
            backend.sampler.sample(logits, [owners.get(row) for row in range(len(places))])

        return sample_and_append
    sampled = backend.sampler.draw(logits, [sampling_args(sequence, ahead) for sequence, ahead in places])

    def append_sampled(sequences: list[Sequence], ahead: int) -> None:
        append_tokens(sequences, [sampled[rows[sequence, ahead]] for sequence in sequences])

    return append_sampled
