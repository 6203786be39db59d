"""Fingerprints of texts, and the search for those that are alike.

Fingerprints are stored and compared between releases, so how they are made is part of the stored format.
"""

import math
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

Signatures = NDArray[Any]  # A row for each text.
Mask = NDArray[np.bool_]

_HASHES = 128  # Of each, one byte is kept.
_SHINGLE = 5  # Characters, since short texts have few words and some scripts have no spaces.
_BATCH_CHARACTERS = 2**16  # So that the passes over it stay in the processor's cache.
_BUCKET = 16  # The rows of one band's value that are compared. With a long shared preamble, a value has thousands.
_BLOCK = 2048
_ODD = np.uint64(0x9E3779B97F4A7C15)
_FACTORS = np.array([xxhash.xxh32_intdigest(bytes([number])) | 1 for number in range(_HASHES)], np.uint32)


class SimilarityIndex(Protocol):
    def repeats(self) -> Mask:
        """Its rows that are like an earlier one of them."""

    def like(self, others: Signatures) -> NDArray[np.intp]:
        """The places of its rows that are like one of these, or at least of those that are no repeats."""


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def exact_signatures(texts: Iterable[str]) -> Signatures:
    digests = b"".join(xxhash.xxh3_128_digest(_plain(text).encode()) for text in texts)
    return np.frombuffer(digests, np.uint8).reshape(-1, 16)


def minhash_signatures(texts: Iterable[str]) -> Signatures:
    return np.concatenate([np.empty((0, _HASHES), np.uint8), *map(_minhash, _batches(texts))])


def vector_signatures(vectors: Iterable[bytes]) -> Signatures:
    matrix = np.stack([np.frombuffer(vector, "<f4") for vector in vectors])
    return np.asarray(matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-20))


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(_plain(text).ljust(_SHINGLE))
        if (size := size + len(batch[-1])) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _minhash(texts: list[str]) -> Signatures:
    characters = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4").astype(np.uint64)
    counts = np.array([len(text) - _SHINGLE + 1 for text in texts])
    places = np.arange(counts.sum()) + np.repeat(np.arange(len(texts)) * (_SHINGLE - 1), counts)
    mixed = np.zeros(len(places), np.uint64)
    for step in range(_SHINGLE):
        mixed = (mixed ^ (mixed >> np.uint64(29)) ^ characters[places + step]) * _ODD
    shingles, starts = (mixed >> np.uint64(32)).astype(np.uint32) | np.uint32(1), np.cumsum(counts) - counts
    least = np.stack([np.minimum.reduceat(shingles * factor, starts) for factor in _FACTORS], axis=1)
    return np.asarray((least * np.uint32(0x9E3779B1)) >> np.uint32(24), np.uint8)


class LshIndex:
    """Compares only the rows that agree on a whole band of their bytes."""

    def __init__(self, prints: Signatures, threshold: float) -> None:
        self._prints, self._band = prints, "<u8" if threshold >= 0.8 else "<u4"
        self._needed = math.ceil(prints.shape[1] * (threshold + (1 - threshold) / 256))  # Bytes also agree by chance.
        self._bands = []
        for values in self._band_values(prints):
            order = np.argsort(values, kind="stable").astype(np.int32)
            self._bands.append((values[order], order))

    def repeats(self) -> Mask:
        found = np.zeros(len(self._prints), bool)
        for start in range(0, len(found), 8 * _BLOCK):
            for _, other in self._pairs(self._prints[start : start + 8 * _BLOCK], start):
                found[start + other] = True
        return found

    def like(self, others: Signatures) -> NDArray[np.intp]:
        return np.concatenate([np.empty(0, np.intp), *(own for own, _ in self._pairs(others, len(self._prints)))])

    def _band_values(self, prints: Signatures) -> Iterator[NDArray[Any]]:
        # First all bytes as one band, so that equal texts meet however crowded the others are.
        words = prints.view("<u8")
        yield (words * _FACTORS[: words.shape[1]]).sum(axis=1, dtype=np.uint64)
        if self._needed < prints.shape[1]:
            yield from prints.view(self._band).T

    def _pairs(self, others: Signatures, start: int) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Places here and in `others`, whose rows count as coming from `start` on. Only earlier rows are paired."""
        for (values, order), wanted in zip(self._bands, self._band_values(others), strict=True):
            other, place = np.arange(len(others)), np.searchsorted(values, wanted)
            for _ in range(_BUCKET):
                near = np.minimum(place, len(values) - 1)
                is_open = (place == near) & (values[near] == wanted[other]) & (order[near] < start + other)
                other, place = other[is_open], place[is_open]
                if not len(other):
                    break
                is_like = (self._prints[order[place]] == others[other]).sum(axis=1) >= self._needed
                yield order[place][is_like], other[is_like]
                place = place + 1


class CosineIndex:
    """Compares every pair."""

    def __init__(self, prints: Signatures, threshold: float) -> None:
        self._prints, self._least = prints, threshold - 1e-5  # Equal vectors reach 1 only up to rounding.

    def repeats(self) -> Mask:
        found = np.zeros(len(self._prints), bool)
        for start in range(0, len(found), _BLOCK):
            block = self._prints[start : start + _BLOCK]
            within = np.tril(block @ block.T >= self._least, -1).any(axis=1)
            found[start : start + _BLOCK] = within | self._any_like(block, self._prints[:start])
        return found

    def like(self, others: Signatures) -> NDArray[np.intp]:
        blocks = (self._prints[start : start + _BLOCK] for start in range(0, len(self._prints), _BLOCK))
        return np.flatnonzero(np.concatenate([self._any_like(block, others) for block in blocks]))

    def _any_like(self, block: Signatures, others: Signatures) -> Mask:
        found = np.zeros(len(block), bool)
        for start in range(0, len(others), _BLOCK):
            found |= (block @ others[start : start + _BLOCK].T >= self._least).any(axis=1)
        return found
