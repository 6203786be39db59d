"""Writes a deterministic automaton as a regular expression, by taking its states out one at a time."""

from typing import NamedTuple

Ranges = tuple[tuple[int, int], ...]  # Of code points, with both ends.

_MAX_STATES = 1000
_MAX_CHARACTERS = 100_000
_START = -1
_END = -2


class Automaton(NamedTuple):
    """A deterministic automaton that starts in the state 0."""

    classes: list[Ranges]
    moves: list[list[int]]  # For each state, the state that each class of characters leads to.
    accepts: list[bool]


def as_pattern(automaton: Automaton) -> str:
    """Return a pattern for the whole of each string that it accepts. Raises `ValueError` if that is too long."""
    if len(automaton.moves) > _MAX_STATES:
        raise ValueError("is too complex")
    edges = _edges(_minimized(automaton))
    sources: dict[int, set[int]] = {state: set() for state in (*edges, _END)}
    for state, targets in edges.items():
        for target in targets:
            sources[target].add(state)

    def growth(state: int) -> int:
        into = [edges[source][state] for source in sources[state]]
        out = edges[state].values()
        return len(out) * sum(map(len, into)) + len(into) * sum(map(len, out))

    while len(edges) > 1:
        state = min(sorted(edges.keys() - {_START}), key=growth)
        if growth(state) > _MAX_CHARACTERS:
            raise ValueError("is too complex")
        onward = edges.pop(state)
        loop = f"(?:{onward.pop(state)})*" if state in onward else ""
        for source in sorted(sources[state] - {state}):
            into = edges[source].pop(state)
            for target, out in onward.items():
                path = into + loop + out
                known = edges[source].get(target)
                edges[source][target] = path if known is None else f"(?:{known}|{path})"
                sources[target].add(source)
        for target in onward:
            sources[target].discard(state)
    if _END not in edges[_START]:
        raise ValueError("matches nothing")
    return edges[_START][_END]


def _minimized(automaton: Automaton) -> Automaton:
    """Merge the states that no string tells apart (Moore's algorithm)."""
    classes, moves, accepts = automaton
    groups = [int(accepting) for accepting in accepts]
    count = 0
    while True:
        numbers: dict[tuple[int, ...], int] = {}
        keys = [(groups[state], *(groups[target] for target in targets)) for state, targets in enumerate(moves)]
        groups = [numbers.setdefault(key, len(numbers)) for key in keys]
        if len(numbers) == count:
            break
        count = len(numbers)
    kept = [groups.index(group) for group in range(count)]
    return Automaton(classes, [[groups[to] for to in moves[state]] for state in kept], [accepts[at] for at in kept])


def _edges(automaton: Automaton) -> dict[int, dict[int, str]]:
    edges = {_START: {0: ""}}
    for state, targets in enumerate(automaton.moves):
        spans: dict[int, list[tuple[int, int]]] = {}
        for ranges, target in zip(automaton.classes, targets, strict=True):
            spans.setdefault(target, []).extend(ranges)
        edges[state] = {target: _character_class(own) for target, own in spans.items()}
        if automaton.accepts[state]:
            edges[state][_END] = ""
    return edges


def _character_class(spans: list[tuple[int, int]]) -> str:
    merged: list[list[int]] = []
    for low, high in sorted(spans):
        if merged and merged[-1][1] + 1 == low:
            merged[-1][1] = high
        else:
            merged.append([low, high])
    return f"[{''.join(_spelled(low) if low == high else f'{_spelled(low)}-{_spelled(high)}' for low, high in merged)}]"


def _spelled(code: int) -> str:
    return chr(code) if code > 0xFF or (code < 0x80 and chr(code).isalnum()) else f"\\x{code:02x}"
