"""Tracks which blocks of the KV cache hold what. Blocks are integers here; the tensors live in the back end."""

from array import array
from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

# Rows arrive in prefix order, so only recent prompts are worth keeping; more would just touch more memory.
_MAX_EVICTABLE_PROMPTS = 256


@dataclass(eq=False, slots=True)
class CachedPrompt:
    salt: str
    tokens: list[int]
    blocks: list[int]

    def sort_key(self) -> tuple[str, list[int]]:
        return self.salt, self.tokens


class Match(NamedTuple):
    length: int
    blocks: list[int]
    fork: int = 0  # Where the tokens part. The match is shorter if the window before that has been freed.


class BlockCache:
    """Reference-counted blocks, and an index of the prompts in them."""

    pages: "list[array[int]] | None" = None  # As `Step.pages`.

    def __init__(self, block_count: int, block_size: int) -> None:
        self.block_count = block_count
        self.block_size = block_size
        self._references = [0] * block_count
        self._free = list(reversed(range(block_count)))  # A stack, so memory that was never needed is never touched.
        self._prompts: list[CachedPrompt] = []  # Sorted, so the longest match is always a neighbour.
        self._evictable: dict[CachedPrompt, None] = {}  # Prompts whose sequence has left, oldest first.

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    @property
    def whole_tokens(self) -> int:
        """The longest sequence that fits with nothing freed. One block is kept as the source of a copy."""
        return (self.block_count - 1) * self.block_size

    def longest_sequence(self, token_budget: int) -> int:
        """Return the length of the longest sequence that can run alone, in steps of that many tokens."""
        return self.whole_tokens

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def make_room(self, count: int) -> bool:
        """Evict cached prompts until `count` blocks are free, and return whether they are."""
        while self.free_blocks < count and self._evictable:
            self._evict_oldest()
        return self.free_blocks >= count

    def allocate(self, count: int) -> list[int]:
        blocks = [self._free.pop() for _ in range(count)]
        self.retain(blocks)
        return blocks

    def retain(self, blocks: list[int]) -> None:
        for block in blocks:
            self._references[block] += 1

    def release(self, blocks: list[int]) -> None:
        for block in blocks:
            assert self._references[block] > 0
            self._references[block] -= 1
            if not self._references[block]:
                self._free_block(block)

    def keep_windows(self, blocks: list[int], forks: Iterable[int]) -> None:
        """Keep what another sequence needs in order to go on from each of those positions. Here, all is kept."""

    def pass_blocks(self, blocks: list[int], passed: int, position: int) -> int:
        """Free what a sequence at that position no longer needs, after its first `passed` blocks.

        Return how many blocks it has passed now.
        """
        return passed

    def longest_match(self, salt: str, tokens: list[int], limit: int) -> Match:
        """Return the longest cached prefix of `tokens`, up to `limit` tokens. Retain its blocks before making room."""
        best = Match(0, [])
        fork = 0
        for prompt in self._candidates(salt, tokens):
            length = min(limit, shared_length(prompt.tokens, tokens)) if prompt.salt == salt else 0
            fork = max(fork, length)
            if (length := self._usable_length(length, prompt.blocks)) > best.length:
                best = Match(length, prompt.blocks)
        return best._replace(fork=fork)

    def remember(self, salt: str, tokens: list[int], blocks: list[int]) -> CachedPrompt:
        """Offer a computed prompt to others. It stays at least until it is retired."""
        prompt = CachedPrompt(salt, tokens, blocks[: self.blocks_for(len(tokens))])
        self.retain(prompt.blocks)
        insort(self._prompts, prompt, key=CachedPrompt.sort_key)
        return prompt

    def retire(self, prompt: CachedPrompt) -> None:
        """Allow a prompt to be evicted, now that its sequence has left the batch."""
        self._evictable[prompt] = None
        if len(self._evictable) > _MAX_EVICTABLE_PROMPTS:
            self._evict_oldest()

    def _candidates(self, salt: str, tokens: list[int]) -> list[CachedPrompt]:
        at = bisect_left(self._prompts, (salt, tokens), key=CachedPrompt.sort_key)
        return self._prompts[max(0, at - 1) : at + 1]

    def _usable_length(self, length: int, blocks: list[int]) -> int:
        return length

    def _free_block(self, block: int) -> None:
        self._free.append(block)

    def _evict_oldest(self) -> None:
        prompt = next(iter(self._evictable))
        del self._evictable[prompt]
        self._prompts.remove(prompt)
        self.release(prompt.blocks)


def shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))
