"""The encoder's step: a pack of texts for each device."""

from collections import deque
from collections.abc import Callable

from torch import Tensor

from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.engines.encoder.packs import Pack, Packer, TokenizedText
from warmbatch_worker.engines.memory import out_of_memory_explained
from warmbatch_worker.engines.planned.backend import finite

_LOW_WATER_TEXTS = 512  # With fewer texts waiting for each pack, the next shard is opened.


class EncoderEngine:
    def __init__(self, encode: Callable[[list[Pack]], Tensor], packer: Packer, packs_at_once: int) -> None:
        """`encode` returns a vector for each text of the packs."""
        self._encode = encode
        self.packer = packer
        self._packs_at_once = packs_at_once
        self._waiting: deque[TokenizedText] = deque()
        self._sequences: dict[TokenizedText, list[Sequence]] = {}  # Equal texts wait as one.

    @property
    def has_room(self) -> bool:
        return len(self._waiting) < _LOW_WATER_TEXTS * self._packs_at_once

    def check(self, sequence: Sequence) -> None:
        pass

    def add(self, sequences: list[Sequence]) -> None:
        for sequence in sorted(sequences, key=lambda sequence: -len(sequence.prompt)):
            if (text := _text_of(sequence)) not in self._sequences:
                self._waiting.append(text)
            self._sequences.setdefault(text, []).append(sequence)

    def abort(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            text = _text_of(sequence)
            self._sequences[text].remove(sequence)
            if not self._sequences[text]:
                del self._sequences[text]
        if sequences:
            self._waiting = deque(text for text in self._waiting if text in self._sequences)

    def reset(self) -> None:
        self._waiting.clear()
        self._sequences.clear()

    def step(self) -> list[Sequence]:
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
            sequences = self._sequences.pop(text)
            packed = vector.tobytes()
            sequences[0].prompt_computed = len(text.tokens)
            for sequence in sequences:
                sequence.embedding = packed
                sequence.finish_reason = "stop"
            finished += sequences
        return finished


def _text_of(sequence: Sequence) -> TokenizedText:
    params = sequence.params
    return TokenizedText(tuple(sequence.prompt), params.unpooled, params.cache_salt, params.second_text)
