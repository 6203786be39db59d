"""Decides whether guessing pays in this step, widens the step by the guesses, and keeps those that were right."""

from collections.abc import Callable
from itertools import count

import torch

from warmbatch_worker.engines.base import Sample
from warmbatch_worker.engines.planned.backend import BLOCK_SIZE, LOGIT_ROWS, Backend
from warmbatch_worker.engines.planned.scheduler import Schedule, Scheduler, Sequence
from warmbatch_worker.engines.planned.speculation.costs import Costs
from warmbatch_worker.engines.planned.speculation.drafter import Drafter, Drafts, Lengths
from warmbatch_worker.engines.planned.step import Step
from warmbatch_worker.engines.sampler import append_tokens, draw_of, needs_logits, sample_next

_LEAST_GAIN = 1.08  # Both the costs and the chances are estimates.


class Speculator:
    costs: Costs | None = None  # Until they are measured, it does not guess.

    def __init__(self, drafter: Drafter, most_tokens: int) -> None:
        self.drafter, self._most_tokens = drafter, most_tokens

    def warm_up(self, backend: Backend, most_tokens: int) -> None:
        self.costs = Costs.measure(backend, most_tokens)
        self.drafter.warm_up()

    @torch.inference_mode()
    def run(self, backend: Backend, scheduler: Scheduler, schedule: Schedule, plainly: Callable[[], None]) -> None:
        spare = min(scheduler.token_budget, LOGIT_ROWS) - len(schedule.step.tokens) - len(schedule.to_sample)
        if not (rooms := self._rooms(scheduler, schedule, spare)):
            plainly()
            return
        before = {sequence: len(sequence.sample.tokens) for sequence in rooms}
        if lengths := self._choose(rooms, len(schedule.step.tokens), spare):
            _verify(backend, schedule, self.drafter.draft(lengths))
        else:
            plainly()
        self.drafter.learn({sequence: sequence.sample.tokens[known:] for sequence, known in before.items()})

    def _rooms(self, scheduler: Scheduler, schedule: Schedule, spare: int) -> Lengths:
        """Guesses stay within the blocks that a sequence has, so they never cost another its place in the cache."""
        tokens = len(schedule.step.tokens)
        if not tokens or spare <= 0 or schedule.to_score or not self.costs:
            return {}
        most = min(spare, self._most_tokens * len(schedule.to_sample))
        if (tokens + most) / self.costs.of(tokens + most) < _LEAST_GAIN * tokens / self.costs.of(tokens):
            return {}  # The batch is full: it would not pay if every guess were right.
        with_span = {id(span.blocks) for span in schedule.step.spans}
        return {
            each: max(0, min(self._most_tokens, len(each.blocks) * BLOCK_SIZE - each.known, _tokens_left(each) - 1))
            for each in scheduler.running
            if each.computed == each.known and id(each.blocks) in with_span
        }

    def _choose(self, rooms: Lengths, tokens: int, spare: int) -> Lengths:
        """The guesses above some chance, for the chance that gives the most tokens a second."""
        assert self.costs
        chances = self.drafter.chances(rooms)
        best: Lengths = {}
        best_rate = _LEAST_GAIN * tokens / self.costs.of(tokens)
        for least in sorted({int(20 * chance) / 20 for own in chances.values() for chance in own}, reverse=True):
            likely = {sequence: [chance for chance in own if chance >= least] for sequence, own in chances.items()}
            lengths = {sequence: len(own) for sequence, own in likely.items() if own}
            if (added := sum(lengths.values())) > spare:
                break
            if lengths:
                seconds = self.costs.of(tokens + added) + self.drafter.seconds(lengths)
                if (rate := (tokens + sum(map(sum, likely.values()))) / seconds) > best_rate:
                    best, best_rate = lengths, rate
        return best


def _tokens_left(sequence: Sequence) -> int:
    return sequence.sample.rules.max_tokens - len(sequence.sample.tokens)


def _widened(step: Step, drafts: Drafts) -> tuple[Step, dict[Sample, list[int]]]:
    """The old outputs keep their numbers. Also returns the outputs that follow each sample's guesses."""
    owners, wide = {id(sequence.blocks): sequence for sequence in drafts}, Step(copies=step.copies)
    moved: list[int] = []
    guessed: dict[Sample, range] = {}
    for span in step.spans:
        own = step.tokens[len(moved) : len(moved) + span.length]
        moved += range(len(wide.tokens), len(wide.tokens) + span.length)
        wide.tokens.extend(own)
        if sequence := owners.get(id(span.blocks)):
            guessed[sequence.sample] = range(len(wide.tokens), len(wide.tokens) + len(drafts[sequence]))
            wide.tokens.extend(drafts[sequence])
        wide.spans.append(span._replace(length=span.length + len(drafts[sequence] if sequence else ())))
    wide.outputs.extend([*(moved[place] for place in step.outputs), *(at for own in guessed.values() for at in own)])
    numbers = count(len(step.outputs))
    return wide, {sample: [next(numbers) for _ in places] for sample, places in guessed.items()}


def _verify(backend: Backend, schedule: Schedule, drafts: Drafts) -> None:
    step, further = _widened(schedule.step, drafts)
    backend.forward(step)
    outputs = {sample: [output, *further.get(sample, [])] for sample, output in schedule.to_sample}
    take = _taker(backend, outputs)
    take(list(outputs), 0)
    for sequence, tokens in drafts.items():
        sequence.sample.drafted += len(tokens)
    going = list(drafts)
    for at in count():
        going = [
            each for each in going if not each.sample.finished and drafts[each][at:][:1] == each.sample.tokens[-1:]
        ]
        if not going:
            return
        for sequence in going:
            sequence.computed += 1
            sequence.sample.accepted += 1
        take([sequence.sample for sequence in going], at + 1)


def _taker(backend: Backend, outputs: dict[Sample, list[int]]) -> Callable[[list[Sample], int], None]:
    """Gives samples their token from so many places ahead. The output head is large, so it runs once for all places."""
    places = [(sample, ahead) for sample, own in outputs.items() for ahead in range(len(own))]
    rows, wanted = {place: row for row, place in enumerate(places)}, [outputs[s][ahead] for s, ahead in places]
    if any(needs_logits(sample) or sample.guide for sample in outputs):
        logits = backend.logits(wanted).clone()
        return lambda samples, ahead: sample_next(backend.draw, logits[[rows[s, ahead] for s in samples]], samples)
    picked = backend.pick(wanted, [draw_of(sample, ahead) for sample, ahead in places])
    return lambda samples, ahead: append_tokens(samples, [picked[rows[sample, ahead]] for sample in samples])
