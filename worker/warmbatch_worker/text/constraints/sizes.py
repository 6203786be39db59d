"""Measures regular expressions and Lark grammars without compiling them, which is what may not end."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

_REPEAT = r"\{\s*\d+\s*(?:,\s*\d*\s*)?\}|[*+?]"
_PATTERN_TOKEN = re.compile(rf"\\[pPxu]\{{[^{{}}]*\}}|\\.|\[(?:\\.|[^]\\])*+\]|\((?:\?:)?|{_REPEAT}|.", re.DOTALL)
_LARK_TOKEN = re.compile(
    r"(?P<comment>//.*|#.*)|(?P<json>%(?:json|regex|llguidance)\s*)"
    r"|(?P<head>[\w-]++)(?:::_)?(?:\.\d+)?(?:\[[^][\n]*\])?[ \t]*:(?!:)"
    rf'|"(?:\\.|[^"\\\n])*+"|/(?:\\.|[^/\\])++/|~\s*\d+|[\w-]+|{_REPEAT}|[][()|]'
)


class Size(NamedTuple):
    length: int  # Of its longest alternative, with each part repeated as often as it must be.
    repeats: int  # How many operators such as `*` and `{2}` it has.
    nesting: int


@dataclass
class _Parentheses:
    longest: int = 0  # Of its alternatives before the current one.
    current: int = 0
    last: int = 0  # The length of the part that a repeat would apply to.


class Lark(NamedTuple):
    rules: dict[str, list[str]]  # The tokens of each rule's body.
    schemas: list[Any]  # Its inline JSON.


def pattern_tokens(pattern: str) -> list[str]:
    return _PATTERN_TOKEN.findall(pattern)


def size_of(tokens: Iterable[str], lengths: Mapping[str, int]) -> Size:
    """Measure a pattern or a rule. `lengths` has the length of each token that stands for more than one character."""
    groups = [_Parentheses()]
    repeats = 0
    nesting = 0
    for token in tokens:
        group = groups[-1]
        if token in ("(", "(?:", "["):
            groups.append(_Parentheses())
            nesting = max(nesting, len(groups) - 1)
        elif token in (")", "]") and len(groups) > 1:
            groups.pop()
            groups[-1].last = max(group.longest, group.current)
            groups[-1].current += groups[-1].last
        elif token == "|":
            groups[-1] = _Parentheses(longest=max(group.longest, group.current))
        elif token in ("*", "+", "?"):
            repeats += 1
        elif least := re.match(r"[{~]\s*(\d{1,12})", token):
            repeats += 1
            repeated = min(group.last * max(1, int(least[1])), 10**15)
            group.current = group.current - group.last + repeated
            group.last = repeated
        else:
            group.last = lengths.get(token, 1)
            group.current += group.last
    return Size(max(groups[0].longest, groups[0].current), repeats, nesting)


def read_lark(text: str) -> Lark:
    """Split a Lark grammar into its rules and its inline JSON.

    Raise `ValueError` for JSON that is not valid. Other mistakes are left for llguidance to find.
    """
    lark = Lark({}, [])
    body: list[str] = []
    position = 0
    while token := _LARK_TOKEN.search(text, position):
        position = token.end()
        if token["json"]:
            schema, position = json.JSONDecoder().raw_decode(text, position)
            lark.schemas.append(schema)
        elif token["head"]:
            body = lark.rules.setdefault(token["head"], [])
        elif not token["comment"]:
            body.append(token[0])
    return lark


def longest_path(references: Mapping[str, set[str]], weights: Mapping[str, int]) -> int:
    """Return the weight of the heaviest chain of references. Names that refer to each other all count, once."""
    depths: dict[str, int] = {}
    for group in groups_from_last(references):
        below = max((depths.get(other, 0) for name in group for other in references[name]), default=0)
        depths |= dict.fromkeys(group, below + sum(weights[name] for name in group))
    return max(depths.values(), default=0)


def groups_from_last(references: Mapping[str, set[str]]) -> Iterator[list[str]]:
    """Yield the strongly connected components, each after those that it refers to (Kosaraju's algorithm)."""
    referrers: dict[str, set[str]] = {name: set() for name in references}
    for name, others in references.items():
        for other in others:
            referrers[other].add(name)
    seen: set[str] = set()
    order = [name for start in references for name in _depth_first(start, referrers, seen)]
    seen.clear()
    for start in reversed(order):
        if group := list(_depth_first(start, references, seen)):
            yield group


def _depth_first(start: str, edges: Mapping[str, set[str]], seen: set[str]) -> Iterator[str]:
    """Yield the names that can be reached and were not yet seen, each when all that it leads to are done."""
    if start in seen:
        return
    seen.add(start)
    path = [(start, iter(edges[start]))]
    while path:
        name, others = path[-1]
        if (other := next((other for other in others if other not in seen), None)) is None:
            path.pop()
            yield name
        else:
            seen.add(other)
            path.append((other, iter(edges[other])))
