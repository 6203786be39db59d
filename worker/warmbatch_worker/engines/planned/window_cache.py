"""The block cache of a model with windows, whose layers give up the pages that their window has passed."""

import sys
from array import array
from collections.abc import Iterable

from warmbatch_worker.engines.planned.cache import BlockCache, CachedPrompt
from warmbatch_worker.engines.planned.windows import LayerGroups

_NO_PAGE = -1


class WindowCache(BlockCache):
    """A block is only a number here. Its memory is a page for each group of layers, from a pool that all share.

    The sequence that allocated a block passes it, which frees its pages in the groups with a window. The exception is
    the window before a fork, where another sequence begins to compute. Those pages stay as long as their block.
    """

    pages: "list[array[int]]"

    def __init__(self, block_count: int, block_size: int, groups: LayerGroups) -> None:
        """`block_count` is how many blocks fit with all their pages."""
        super().__init__(block_count, block_size)
        self._groups = groups
        self.pages = [array("q", [_NO_PAGE] * block_count) for _ in range(groups.count)]
        self._windowed = self.pages[groups.full_count :]
        self._free_pages = list(reversed(range(block_count * groups.count)))
        self._kept: set[int] = set()
        self._latest: CachedPrompt | None = None

    @property
    def free_blocks(self) -> int:
        return len(self._free_pages) // self._groups.count

    def longest_sequence(self, token_budget: int) -> int:
        groups = self._groups
        in_window = self.blocks_for(max(window.size for window in groups.windows) + token_budget) + 1
        if in_window >= self.block_count:
            return self.whole_tokens
        if not groups.full_count:
            return sys.maxsize
        spare_pages = (self.block_count - 1 - in_window) * groups.count
        return (in_window + spare_pages // groups.full_count) * self.block_size

    def allocate(self, count: int) -> list[int]:
        while len(self._free) < count:
            self._add_block_number()
        blocks = super().allocate(count)
        for pages in self.pages:
            for block in blocks:
                pages[block] = self._free_pages.pop()
        return blocks

    def keep_windows(self, blocks: list[int], forks: Iterable[int]) -> None:
        for fork in forks:
            # One block more, since the rows of a later shard may part a few tokens earlier.
            first = max(0, self._first_needed(fork) - 1)
            self._kept.update(blocks[first : self.blocks_for(fork)])

    def pass_blocks(self, blocks: list[int], passed: int, position: int) -> int:
        first = self._first_needed(position)
        for block in blocks[passed:first]:
            if block not in self._kept:
                self._free_pages_of(block, self._windowed)
        return max(passed, first)

    def remember(self, salt: str, tokens: list[int], blocks: list[int]) -> CachedPrompt:
        self._latest = super().remember(salt, tokens, blocks)
        return self._latest

    def _candidates(self, salt: str, tokens: list[int]) -> list[CachedPrompt]:
        """Add the latest prompt, which may have kept a window that the neighbours have freed."""
        neighbours = super()._candidates(salt, tokens)
        if self._latest is None or self._latest in neighbours or self._latest not in self._prompts:
            return neighbours
        return [*neighbours, self._latest]

    def _usable_length(self, length: int, blocks: list[int]) -> int:
        """Return the longest part of a prefix whose last window still has its pages."""
        at = self.blocks_for(length)
        while at > self._first_needed(length):
            at -= 1
            if self._windowed[0][blocks[at]] == _NO_PAGE:
                length = at * self.block_size
        return length

    def _first_needed(self, position: int) -> int:
        """Return the first block that the token at a position attends to, in the layers with a window."""
        return self._groups.oldest_seen(position) // self.block_size

    def _free_block(self, block: int) -> None:
        super()._free_block(block)
        self._kept.discard(block)
        self._free_pages_of(block, self.pages)

    def _free_pages_of(self, block: int, groups: "list[array[int]]") -> None:
        for pages in groups:
            if pages[block] != _NO_PAGE:
                self._free_pages.append(pages[block])
                pages[block] = _NO_PAGE

    def _add_block_number(self) -> None:
        self._free.append(len(self._references))
        self._references.append(0)
        for pages in self.pages:
            pages.append(_NO_PAGE)
