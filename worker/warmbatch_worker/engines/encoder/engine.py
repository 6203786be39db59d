"""The encoder's step: a pack of texts for each device."""

from collections import deque
from collections.abc import Callable

from torch import Tensor

from warmbatch_worker.engines.base import Sample
from warmbatch_worker.engines.encoder.packs import Pack, Packer, Text
from warmbatch_worker.engines.memory import out_of_memory_explained
from warmbatch_worker.engines.planned.backend import finite

_ROOM = 512  # Texts. With fewer waiting, the next shard is opened.


class EncoderEngine:
    def __init__(self, encode: Callable[[list[Pack]], Tensor], packer: Packer, packs_at_once: int) -> None:
        """`encode` gives a vector for each text of the packs."""
        self._encode, self.packer, self._packs_at_once = encode, packer, packs_at_once
        self._waiting: deque[Text] = deque()
        self._askers: dict[Text, list[Sample]] = {}  # Equal texts wait as one.

    @property
    def has_room(self) -> bool:
        return len(self._waiting) < _ROOM * self._packs_at_once

    def check(self, sample: Sample) -> None:
        pass

    def add(self, samples: list[Sample]) -> None:
        for sample in sorted(samples, key=lambda sample: -len(sample.prompt)):
            if (text := _text_of(sample)) not in self._askers:
                self._waiting.append(text)
            self._askers.setdefault(text, []).append(sample)

    def abort(self, samples: list[Sample]) -> None:
        for sample in samples:
            self._askers[text := _text_of(sample)].remove(sample)
            if not self._askers[text]:
                del self._askers[text]
        if samples:
            self._waiting = deque(text for text in self._waiting if text in self._askers)

    def reset(self) -> None:
        self._waiting.clear()
        self._askers.clear()

    def step(self) -> list[Sample]:
        packs: list[Pack] = []
        while self._waiting and len(packs) < self._packs_at_once:
            packs.append(self.packer.pack(iter(self._waiting)))
            for _ in packs[-1].texts:
                self._waiting.popleft()
        if not packs:
            return []
        with out_of_memory_explained():
            vectors = finite(self._encode(packs)).numpy()
        finished = []
        for text, vector in zip((text for pack in packs for text in pack.texts), vectors, strict=True):
            askers, packed = self._askers.pop(text), vector.tobytes()
            askers[0].prompt_computed = len(text.tokens)
            for sample in askers:
                sample.embedding, sample.finish_reason = packed, "stop"
            finished += askers
        return finished


def _text_of(sample: Sample) -> Text:
    return Text(tuple(sample.prompt), sample.rules.unpooled, sample.rules.cache_salt)
