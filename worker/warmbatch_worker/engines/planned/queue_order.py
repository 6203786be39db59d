"""The order in which a batch of sequences enters the engine."""

from itertools import pairwise

from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.engines.planned.cache import shared_length


def shared_by(one: Sequence, other: Sequence) -> int:
    """Return the length of the prefix that one sequence can take from the other."""
    return shared_length(one.prefix_key, other.prefix_key) if _has_same_salt(one, other) else 0


def in_queue_order(sequences: list[Sequence], longest_first: bool) -> list[Sequence]:
    """Walk the prefix tree, so that each prefix is computed once.

    With `longest_first`, each fork's branch with the highest `max_tokens` goes first, so that the longest answers do
    not run on alone after all others have ended.
    """
    ordered = sorted(sequences, key=lambda sequence: sequence.prefix_order)
    limits = [sequence.params.max_tokens for sequence in ordered]
    has_images = any(sequence.images for sequence in ordered)  # An image's rows must stay together.
    if not longest_first or len(set(limits)) <= 1 or has_images:
        return ordered
    # Salts fork above the root, which keeps each adapter's rows together.
    shared = [shared_by(one, other) if _has_same_salt(one, other) else -1 for one, other in pairwise(ordered)]
    walk = []
    stack = [range(len(ordered))]
    while stack:
        tree = stack.pop()
        if len(tree) == 1:
            walk.append(ordered[tree.start])
            continue
        fork = min(shared[tree.start : tree.stop - 1])
        cuts = [tree.start, *(at + 1 for at in tree[:-1] if shared[at] == fork), tree.stop]
        branches = [range(*ends) for ends in pairwise(cuts)]
        # A prompt that ends at the fork goes first, or its last token would be computed twice.
        branches.sort(key=lambda own: (len(ordered[own.start].prompt) > fork, -max(limits[own.start : own.stop])))
        stack += reversed(branches)
    return walk


def _has_same_salt(one: Sequence, other: Sequence) -> bool:
    return one.params.cache_salt == other.params.cache_salt
