"""Signatures of texts, and the indexes that find those that are alike.

Signatures are stored and compared between releases, so how they are made is part of the stored format.
"""

import math
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

Signatures = NDArray[Any]  # It has a row for each text.
Mask = NDArray[np.bool_]

_HASHES = 128  # One byte of each hash is kept.
_SHINGLE = 5  # It counts characters, since short texts have few words and some scripts have no spaces.
_BATCH_CHARACTERS = 2**16  # The passes over a batch of this size stay in the processor's cache.
_BUCKET = 16  # Only so many rows with one band's value are compared. With a long shared preamble there are thousands.
_BLOCK = 2048
_ODD = np.uint64(0x9E3779B97F4A7C15)
_FACTORS = np.array([xxhash.xxh32_intdigest(bytes([number])) | 1 for number in range(_HASHES)], np.uint32)


class SimilarityIndex(Protocol):
    def repeats(self) -> Mask:
        """Return which of the index's rows are like an earlier one of them."""

    def like(self, others: Signatures) -> NDArray[np.intp]:
        """Return the positions of the index's rows that are like one of these. Repeats may be left out."""


def _normalize(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def exact_signatures(texts: Iterable[str]) -> Signatures:
    digests = b"".join(xxhash.xxh3_128_digest(_normalize(text).encode()) for text in texts)
    return np.frombuffer(digests, np.uint8).reshape(-1, 16)


def minhash_signatures(texts: Iterable[str]) -> Signatures:
    return np.concatenate([np.empty((0, _HASHES), np.uint8), *map(_minhash, _batches(texts))])


def vector_signatures(vectors: Iterable[bytes]) -> Signatures:
    matrix = np.stack([np.frombuffer(vector, "<f4") for vector in vectors])
    return np.asarray(matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-20))


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch = []
    size = 0
    for text in texts:
        batch.append(_normalize(text).ljust(_SHINGLE))
        size += len(batch[-1])
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _minhash(texts: list[str]) -> Signatures:
    characters = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4").astype(np.uint64)
    counts = np.array([len(text) - _SHINGLE + 1 for text in texts])
    # Where each shingle begins. None reaches from one text into the next.
    positions = np.arange(counts.sum()) + np.repeat(np.arange(len(texts)) * (_SHINGLE - 1), counts)
    mixed = np.zeros(len(positions), np.uint64)
    for offset in range(_SHINGLE):
        mixed = (mixed ^ (mixed >> np.uint64(29)) ^ characters[positions + offset]) * _ODD
    shingles = (mixed >> np.uint64(32)).astype(np.uint32) | np.uint32(1)
    starts = np.cumsum(counts) - counts
    minima = np.stack([np.minimum.reduceat(shingles * factor, starts) for factor in _FACTORS], axis=1)
    return np.asarray((minima * np.uint32(0x9E3779B1)) >> np.uint32(24), np.uint8)


class LshIndex:
    """Locality-sensitive hashing: only the rows that agree on a whole band of their bytes are compared."""

    def __init__(self, signatures: Signatures, threshold: float) -> None:
        self._signatures = signatures
        self._band_type = "<u8" if threshold >= 0.8 else "<u4"
        # One byte in 256 also agrees by chance.
        self._needed_bytes = math.ceil(signatures.shape[1] * (threshold + (1 - threshold) / 256))
        self._bands = []
        for values in self._band_values(signatures):
            order = np.argsort(values, kind="stable").astype(np.int32)
            self._bands.append((values[order], order))

    def repeats(self) -> Mask:
        found = np.zeros(len(self._signatures), bool)
        for start in range(0, len(found), 8 * _BLOCK):
            for _, other in self._similar_pairs(self._signatures[start : start + 8 * _BLOCK], start):
                found[start + other] = True
        return found

    def like(self, others: Signatures) -> NDArray[np.intp]:
        pairs = self._similar_pairs(others, len(self._signatures))
        return np.concatenate([np.empty(0, np.intp), *(own for own, _ in pairs)])

    def _band_values(self, signatures: Signatures) -> Iterator[NDArray[Any]]:
        # All bytes together are the first band, so that equal texts meet however crowded the other bands are.
        words = signatures.view("<u8")
        yield (words * _FACTORS[: words.shape[1]]).sum(axis=1, dtype=np.uint64)
        if self._needed_bytes < signatures.shape[1]:
            yield from signatures.view(self._band_type).T

    def _similar_pairs(self, others: Signatures, start: int) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Yield the positions of rows that are alike, in this index and in `others`.

        The rows of `others` count as numbered from `start`, and each is paired only with rows before it.
        """
        for (values, order), wanted in zip(self._bands, self._band_values(others), strict=True):
            other = np.arange(len(others))
            position = np.searchsorted(values, wanted)
            for _ in range(_BUCKET):
                near = np.minimum(position, len(values) - 1)
                is_candidate = (position == near) & (values[near] == wanted[other]) & (order[near] < start + other)
                other = other[is_candidate]
                position = position[is_candidate]
                if not len(other):
                    break
                is_like = (self._signatures[order[position]] == others[other]).sum(axis=1) >= self._needed_bytes
                yield order[position][is_like], other[is_like]
                position = position + 1


class CosineIndex:
    """Every pair of unit vectors is compared."""

    def __init__(self, signatures: Signatures, threshold: float) -> None:
        self._vectors = signatures
        self._threshold = threshold - 1e-5  # Equal vectors reach 1 only up to rounding.

    def repeats(self) -> Mask:
        found = np.zeros(len(self._vectors), bool)
        for start in range(0, len(found), _BLOCK):
            block = self._vectors[start : start + _BLOCK]
            within = np.tril(block @ block.T >= self._threshold, -1).any(axis=1)
            found[start : start + _BLOCK] = within | self._any_like(block, self._vectors[:start])
        return found

    def like(self, others: Signatures) -> NDArray[np.intp]:
        blocks = (self._vectors[start : start + _BLOCK] for start in range(0, len(self._vectors), _BLOCK))
        return np.flatnonzero(np.concatenate([self._any_like(block, others) for block in blocks]))

    def _any_like(self, block: Signatures, others: Signatures) -> Mask:
        found = np.zeros(len(block), bool)
        for start in range(0, len(others), _BLOCK):
            found |= (block @ others[start : start + _BLOCK].T >= self._threshold).any(axis=1)
        return found
