"""Filters for regular expressions. They use the `regex` package, since only that can give up on a search."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import regex
from jinja2 import nodes
from jinja2.exceptions import TemplateRuntimeError

from warmbatch.formats.table.templates.values import Missing
from warmbatch_worker.errors import Refused

_SECONDS = 2.0
_MAX_REPEATS = 10_000  # The package writes a counted repeat out in full.


def check_patterns(tree: nodes.Template, label: str) -> None:
    """Refuse a template with a pattern that would fail on every row."""
    for node in tree.find_all(nodes.Filter):
        if node.name in PATTERN_FILTERS and node.args and isinstance(pattern := node.args[0], nodes.Const):
            try:
                _compiled(pattern.value)
            except TemplateRuntimeError as error:
                raise Refused(f"{label} cannot be used: {error}.") from None


def _search(text: Any, pattern: Any) -> Any:
    """Return the first match, or its first group if the pattern has one."""
    with _limited(text, pattern) as compiled:
        match = compiled.search(text, timeout=_SECONDS)
    found = match and _found(match)
    return Missing(name=f"A match of {pattern}") if found is None else found


def _find_all(text: Any, pattern: Any) -> list[str | None]:
    with _limited(text, pattern) as compiled:
        return [_found(match) for match in compiled.finditer(text, timeout=_SECONDS)]


def _replace(text: Any, pattern: Any, replacement: str = "") -> Any:
    with _limited(text, pattern) as compiled:
        return compiled.sub(lambda _: replacement, text, timeout=_SECONDS)  # A cell's backslashes stay text.


def _found(match: Any) -> Any:
    return match[1 if match.re.groups else 0]


@contextmanager
def _limited(text: Any, pattern: Any) -> Iterator[Any]:
    if not isinstance(text, str):
        raise TemplateRuntimeError("a pattern is matched against text; write `| string` before it")
    try:
        yield _compiled(pattern)
    except TimeoutError:
        raise TemplateRuntimeError(f"the pattern took more than {_SECONDS:g} s; simplify it") from None


def _compiled(pattern: Any) -> Any:
    if not isinstance(pattern, str):
        raise TemplateRuntimeError("a pattern must be text")
    if "\b" in pattern:
        raise TemplateRuntimeError("in Jinja's quotes \\b is a backspace; for the edge of a word write \\\\b")
    repeats = 1
    for count in regex.findall(r"\{(\d+)", pattern):
        repeats *= max(1, int(count))
    if repeats > _MAX_REPEATS:
        raise TemplateRuntimeError(f"the pattern's counts multiply to more than {_MAX_REPEATS:,}; write + for some")
    try:
        return regex.compile(pattern)
    except regex.error as error:
        raise TemplateRuntimeError(f"the pattern {pattern[:60]!r} is not valid ({error})") from None


PATTERN_FILTERS: dict[str, Callable[..., Any]] = {
    "regex_findall": _find_all,
    "regex_replace": _replace,
    "regex_search": _search,
}
