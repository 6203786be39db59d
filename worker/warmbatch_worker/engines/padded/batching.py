"""Decides which waiting samples make the next batch, and when a batch has become too empty to go on with."""

from typing import NamedTuple

from warmbatch_worker.engines.base import Sample
from warmbatch_worker.engines.padded.shapes import Shape

_PROMPT_TOKEN_COST = 0.5  # Against a generated one, which also reads the weights and the cache.


class Batch(NamedTuple):
    shape: Shape
    samples: list[Sample]


def known(sample: Sample) -> int:
    return len(sample.prompt) + len(sample.tokens)


def remaining(sample: Sample) -> int:
    return max(1, sample.rules.max_tokens - len(sample.tokens))


class Batcher:
    def __init__(self, shapes: list[Shape], is_resumable: bool, same_ending: bool) -> None:
        """Without shapes, each sample is a batch of exactly its size. Beams need rows with the `same_ending`."""
        self.shapes, self.waiting = shapes, list[Sample]()
        self._is_resumable, self._same_ending = is_resumable, same_ending

    def shapes_for(self, sample: Sample) -> list[Shape]:
        """Those of the smallest size that holds it, fewest rows first."""
        if not self.shapes:
            return [Shape(1, known(sample), remaining(sample))]
        first = next((shape for shape in self.shapes if self._holds(shape, sample)), None)
        return [shape for shape in self.shapes if first and shape[1:] == first[1:]]

    def add(self, samples: list[Sample]) -> None:
        # Longest first, so that shorter ones are left to fill the empty seats.
        self.waiting += sorted(samples, key=lambda sample: (-self.shapes_for(sample)[0].prompt, -remaining(sample)))

    def next_batch(self) -> Batch:
        """The oldest sample, and those most like it."""
        first = self.waiting[0]
        shapes = self.shapes_for(first)
        size = shapes[0]
        others = [s for s in self.waiting[1:] if self._holds(size, s) and self._ending(s) == self._ending(first)]
        is_smaller = {sample: self.shapes_for(sample)[0][1:] != size[1:] for sample in others}
        others.sort(key=lambda sample: (is_smaller[sample], abs(remaining(sample) - remaining(first))))
        shape = _fitting(shapes, rows=1 + len(others) - sum(is_smaller.values()), riders=sum(is_smaller.values()))
        samples = [first, *others[: shape.rows - 1]]
        chosen = set(samples)
        self.waiting = [sample for sample in self.waiting if sample not in chosen]
        return Batch(shape, samples)

    def should_regroup(self, shape: Shape, live: list[Sample], empty_steps: int) -> bool:
        """Once the empty seats have cost as much as reading the live rows again would, in a batch that suits them."""
        if not self._is_resumable or 2 * len(live) > shape.rows:
            return False
        shapes = self.shapes_for(max(live, key=known))
        seats = len(live) if len(self.waiting) >= shape.rows else _fitting(shapes, len(live), 0).rows
        cost, saved = seats * shapes[0].prompt * _PROMPT_TOKEN_COST, (shape.rows - seats) * max(map(remaining, live))
        return min(empty_steps, saved) > cost

    def _holds(self, shape: Shape, sample: Sample) -> bool:
        return shape.holds(known(sample), 1 if self._is_resumable else remaining(sample))

    def _ending(self, sample: Sample) -> object:
        return self._same_ending and (sample.rules.max_tokens, sample.rules.end_tokens)


def _fitting(shapes: list[Shape], rows: int, riders: int) -> Shape:
    """The smallest that holds the rows; or one of half its size, if it would stay more than a quarter empty."""
    at = next((at for at, shape in enumerate(shapes) if shape.rows >= rows), len(shapes) - 1)
    is_halved = at > 0 and 4 * (rows + riders) < 3 * shapes[at].rows and shapes[at - 1].rows >= shapes[at].rows // 2
    return shapes[at - is_halved]
