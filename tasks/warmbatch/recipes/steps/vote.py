"""`vote` keeps one of an earlier step's samples: the first with the value that most of them have."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from warmbatch.jobs.options import Text
from warmbatch.recipes.state.batches import RecipeRow, Rejection
from warmbatch.recipes.steps.base import BatchProcessor, BuildContext, RecipeStep, StepOptions, StepOutput, StepRun
from warmbatch.recipes.steps.fields import Jinja
from warmbatch.validation.yaml_file import at
from warmbatch_worker.errors import BadRequest, Refused


class Vote(StepOptions):
    by: Jinja
    votes_into: Text = "votes"


class VoteStep(RecipeStep):
    def __init__(self, options: Vote, context: BuildContext) -> None:
        if not context.fan_out.has_samples:
            raise Refused("`vote` chooses among samples; give an earlier `generate` several, as in `samples: 8`.")
        self._shared_path_length = context.fan_out.collapse_samples()
        self._votes_column = options.votes_into
        with at("by"):
            self._by = context.columns.expression(options.by, "by")
        with at("votes_into"):
            context.columns.add(options.votes_into, "integer")

    @contextmanager
    def processor(self, step_run: StepRun) -> Iterator[BatchProcessor]:
        yield self._process_batch

    def _process_batch(self, first_index: int, rows: list[RecipeRow]) -> StepOutput:
        for _, group in groupby(rows, lambda row: row.path[: self._shared_path_length]):
            samples = []
            voters: dict[Hashable, list[RecipeRow]] = defaultdict(list)
            for row in group:
                try:
                    value = self._by(row.cells)
                except BadRequest as error:
                    yield Rejection(row, str(error))
                    continue
                samples.append(row)
                if value is not None:
                    voters[_ballot(value)].append(row)
            if samples:
                yield from self._choose(samples, majority=max(voters.values(), key=len, default=[]))

    def _choose(self, samples: list[RecipeRow], majority: list[RecipeRow]) -> StepOutput:
        """Keep a sample even if none has voted, so that an accuracy counts the question as missed."""
        kept = (majority or samples)[0]
        yield kept.with_cells({self._votes_column: len(majority)})
        for row in samples:
            if row is not kept:
                yield Rejection(row, "Another sample was chosen.", is_counted=False)


def _ballot(value: Any) -> Hashable:
    """Return a key that is the same for equal values."""
    if isinstance(value, dict):
        return frozenset((name, _ballot(each)) for name, each in value.items())
    return tuple(map(_ballot, value)) if isinstance(value, list | tuple) else value
