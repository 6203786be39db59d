"""Rewrites a schema's pattern without look-arounds and word boundaries, which llguidance cannot follow.

The pattern becomes an automaton in which a look-ahead is a second thread that must also succeed. That is made
deterministic, and written out again as a plain pattern that matches the same strings.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from warmbatch_worker.text.constraints.automata import Automaton, Ranges, as_pattern
from warmbatch_worker.text.constraints.sizes import pattern_tokens

_MAX_WORK = 300_000
_ANY: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
_WORD: Ranges = ((48, 57), (65, 90), (95, 95), (97, 122))
_LINE_BREAKS: Ranges = ((10, 10), (13, 13), (0x2028, 0x2029))
_WIDE_SPACES = (0xA0, 0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000, 0xFEFF)
_CATEGORIES: dict[str, Ranges] = {  # As in ECMAScript, whose patterns JSON Schema uses.
    "DIGIT": ((48, 57),),
    "WORD": _WORD,
    "SPACE": ((9, 13), (32, 32), (0x2000, 0x200A), *((code, code) for code in _WIDE_SPACES)),
}

# A state holds alternatives, each a set of threads that must all succeed. A thread is the number of a node that waits
# for a character, `_END`, or a state that must fail.
State = frozenset[frozenset[Any]]
_END = -1
_TRUE: State = frozenset([frozenset()])
_FALSE: State = frozenset()


def plain_patterns(pattern: str) -> list[str]:
    """Return patterns without look-arounds, which a string matches all of just if it matches the given one."""
    tokens = pattern_tokens(pattern)
    if not _looks_around(tokens):
        return [pattern]
    # Look-aheads at the start are patterns of their own. Kept apart, their automata do not multiply.
    parts = []
    while tokens[:3] == ["^", "(", "?"] and tokens[3:4] in (["="], ["!"]) and (end := _group_end(tokens)):
        inner = "".join(tokens[4:end])
        parts.append(f"^(?:{inner})" if tokens[3] == "=" else f"^(?!{inner})")
        tokens = ["^", *tokens[end + 1 :]]
    parts.append("".join(tokens))
    return [single_pattern(part) for part in parts]


@lru_cache(256)
def single_pattern(pattern: str) -> str:
    """Return one pattern without look-arounds. Raises `ValueError` if there is none of a workable size."""
    if not _looks_around(pattern_tokens(pattern)):
        return pattern
    try:
        parsed = _parser.parse(re.sub(r"\(\?<(?=\w)", "(?P<", pattern))
        if parsed.state.flags & ~re.UNICODE:
            raise ValueError("has flags")
        return f"^{as_pattern(_Threads(parsed).automaton())}$"
    except (re.error, OverflowError, RecursionError):
        cause = "has syntax that is not supported"
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"the pattern {pattern[:80]!r} looks around and {cause}")


def _looks_around(tokens: list[str]) -> bool:
    outline = "".join(token if len(token) == 1 else "_" for token in tokens)
    return bool(re.search(r"\(\?<?[=!]", outline)) or r"\b" in tokens or r"\B" in tokens


def _group_end(tokens: list[str]) -> int | None:
    """Return where the first group closes, if all of the pattern depends on it."""
    depth = 0
    end = None
    for at, token in enumerate(tokens):
        if token in ("(", "(?:"):
            depth += 1
        elif token == ")":
            depth -= 1
        if depth == 0 and token == "|":
            return None
        if depth == 0 and token == ")" and end is None:
            end = at
    return None if end is None or "".join(tokens[end + 1 : end + 2]).startswith(("*", "?", "{", "+")) else end


class _Threads:
    """A node is a tuple of its kind and its operands, which are the numbers of other nodes, or ranges."""

    def __init__(self, parsed: Any) -> None:
        self._nodes: list[tuple[Any, ...]] = []
        self._work = 0
        self._success = self._add("all")
        self._start = self._add("any")  # A pattern may match anywhere in the string.
        skip = self._add("character", _ANY, self._start)
        self._nodes[self._start] = ("any", self._sequence(parsed, self._success), skip)

    def automaton(self) -> Automaton:
        classes = _partition({node[1] for node in self._nodes if node[0] in ("character", "behind")})
        states = [self._expand(self._start, None)]
        numbers = {states[0]: 0}
        moves = []
        for state in states:
            targets = [self._step(state, ranges[0][0]) for ranges in classes]
            for target in targets:
                if numbers.setdefault(target, len(states)) == len(states):
                    states.append(target)
            moves.append([numbers[target] for target in targets])
        return Automaton(classes, moves, [_accepts(state) for state in states])

    def _add(self, *node: Any) -> int:
        self._spend(20)
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise ValueError("is too complex")

    def _sequence(self, items: Any, then: int) -> int:
        for operator, operand in reversed(list(items)):
            then = self._item(str(operator), operand, then)
        return then

    def _item(self, operator: str, operand: Any, then: int) -> int:
        if (ranges := _ranges_of(operator, operand)) is not None:
            return self._add("character", ranges, then)
        match operator, operand:
            case "SUBPATTERN", (_, 0, 0, items):
                return self._sequence(items, then)
            case "BRANCH", (_, branches):
                return self._add("any", *(self._sequence(branch, then) for branch in branches))
            case (("MAX_REPEAT" | "MIN_REPEAT"), (min_count, max_count, items)):
                return self._repeat(items, min_count, max_count, then)
            case "AT", _:
                return self._add("all", self._anchor(str(operand)), then)
            case (("ASSERT" | "ASSERT_NOT"), (direction, items)):
                test = self._sequence(items, self._success) if direction > 0 else self._behind(items)
                return self._add("all", test if operator == "ASSERT" else self._add("not", test), then)
        raise ValueError("has syntax that is not supported")

    def _repeat(self, items: Any, min_count: int, max_count: int, then: int) -> int:
        rest = then
        if max_count == _parser.MAXREPEAT:
            rest = self._add("any")
            self._nodes[rest] = ("any", self._sequence(items, rest), then)
        else:
            for _ in range(max_count - min_count):
                rest = self._add("any", self._sequence(items, rest), then)
        for _ in range(min_count):
            rest = self._sequence(items, rest)
        return rest

    def _behind(self, items: Any) -> int:
        if len(items) != 1 or (ranges := _ranges_of(str(items[0][0]), items[0][1])) is None:
            raise ValueError("looks behind by more than one character")
        return self._add("behind", ranges)

    def _anchor(self, name: str) -> int:
        if name.startswith("AT_BEGINNING"):
            return self._add("not", self._add("behind", _ANY))
        if name.startswith("AT_END"):
            return self._add("end")
        before = self._add("behind", _WORD)
        after = self._add("character", _WORD, self._success)
        leaving = self._add("all", before, self._add("not", after))
        boundary = self._add("any", leaving, self._add("all", self._add("not", before), after))
        return boundary if name == "AT_BOUNDARY" else self._add("not", boundary)

    def _expand(self, number: int, previous: int | None, path: frozenset[int] = frozenset()) -> State:
        """Return the state at a node, after the character `previous`. `path` ends loops that take no character."""
        self._spend(1)
        kind, *operands = self._nodes[number]
        if number in path:
            return _FALSE
        if kind in ("character", "end"):
            return frozenset([frozenset([_END if kind == "end" else number])])
        if kind == "behind":
            return _TRUE if previous is not None and _holds(operands[0], previous) else _FALSE
        states = [self._expand(operand, previous, path | {number}) for operand in operands]
        if kind == "not":
            return _negated(states[0])
        return _any(states) if kind == "any" else self._all(states)

    def _step(self, state: State, character: int) -> State:
        return _any([self._all([self._step_thread(thread, character) for thread in threads]) for threads in state])

    def _step_thread(self, thread: Any, character: int) -> State:
        if isinstance(thread, frozenset):
            return _negated(self._step(thread, character))
        if thread == _END or not _holds(self._nodes[thread][1], character):
            return _FALSE
        return self._expand(self._nodes[thread][2], character)

    def _all(self, states: list[State]) -> State:
        combined = _TRUE
        for state in states:
            self._spend(1 + len(combined) * len(state))
            combined = frozenset(ours | theirs for ours in combined for theirs in state)
        return combined


def _any(states: list[State]) -> State:
    combined = _FALSE.union(*states)
    return _TRUE if frozenset() in combined else combined


def _negated(state: State) -> State:
    if state == _TRUE:
        return _FALSE
    if state == _FALSE:
        return _TRUE
    return frozenset([frozenset([state])])


def _accepts(state: State) -> bool:
    return any(
        all(not _accepts(thread) if isinstance(thread, frozenset) else thread == _END for thread in threads)
        for threads in state
    )


def _ranges_of(operator: str, operand: Any) -> Ranges | None:
    """Return the characters of an item that matches exactly one."""
    match operator:
        case "LITERAL":
            return ((operand, operand),)
        case "RANGE":
            return (operand,)
        case "NOT_LITERAL":
            return _complement([(operand, operand)])
        case "ANY":
            return _complement(_LINE_BREAKS)
        case "CATEGORY":
            ranges = _CATEGORIES[str(operand).rpartition("_")[2]]
            return _complement(ranges) if "_NOT_" in str(operand) else ranges
        case "IN":
            ranges = tuple(span for kind, value in operand for span in _ranges_of(str(kind), value) or ())
            return _complement(ranges) if str(operand[0][0]) == "NEGATE" else ranges
    return None


def _holds(ranges: Ranges, character: int) -> bool:
    return any(low <= character <= high for low, high in ranges)


def _complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    given = tuple(ranges)
    return tuple(span for part in _partition({given}) if not _holds(given, part[0][0]) for span in part)


def _partition(sets: set[Ranges]) -> list[Ranges]:
    """Split all characters into classes that none of the sets tells apart."""
    edges = sorted({edge for ranges in (_ANY, *sets) for low, high in ranges for edge in (low, high + 1)})
    if len(edges) * len(sets) > _MAX_WORK:
        raise ValueError("is too complex")
    classes: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
    for low, after in pairwise(edges):
        if _holds(_ANY, low):
            classes.setdefault(tuple(_holds(ranges, low) for ranges in sets), []).append((low, after - 1))
    return [tuple(spans) for spans in classes.values()]
