"""The limits on a constraint. Past them, llguidance would overflow its stack, or take minutes and gigabytes."""

from typing import Any

from warmbatch_worker.text.constraints.schemas import Schema, children, resolve, subschemas
from warmbatch_worker.text.constraints.sizes import groups_from_last, longest_path, pattern_tokens, read_lark, size_of

MAX_CHARACTERS = 2_000_000  # Of a row's schemas, or of its choices.
MAX_CHOICES = 50_000
MAX_SCHEMA_DEPTH = 400
MAX_SCHEMA_PARTS = 40_000  # Subschemas, and the values of enums.
MAX_PROPERTIES = 10_000
MAX_OPTIONAL_PROPERTIES = 2_500  # In one object. The time to compile it grows with their square.
MAX_PATTERN_CHARACTERS = 50_000
MAX_REPEATS = 2_000  # In one pattern or rule.
MAX_REQUIRED_LENGTH = 100_000
MAX_GRAMMAR_CHARACTERS = 200_000
MAX_GRAMMAR_RULES = 2_000
MAX_GRAMMAR_DEPTH = 1_000


def check_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it has {count:,} {what}, and the limit is {limit:,}")


def check_pattern(pattern: str) -> int:
    """Raise `ValueError` if the pattern is past a limit. Return the length of the text that it can require."""
    check_at_most(len(pattern), MAX_PATTERN_CHARACTERS, "characters in a pattern")
    size = size_of(pattern_tokens(pattern), {})
    check_at_most(size.repeats, MAX_REPEATS, "repetitions in a pattern")
    check_at_most(size.length, MAX_REQUIRED_LENGTH, "characters that a pattern requires")
    return size.length


def check_schemas(schemas: list[Any]) -> None:
    """Raise `ValueError` if the schemas are past a limit. The limits on size hold for all of them together."""
    parts = 0
    properties = 0
    patterns: set[str] = set()
    for schema in schemas:
        for part in subschemas(schema):
            listed = part.get("properties")
            required = part.get("required")
            if isinstance(listed, dict):
                properties += len(listed)
                optional = listed.keys() - map(str, required if isinstance(required, list) else [])
                check_at_most(len(optional), MAX_OPTIONAL_PROPERTIES, "optional properties in one object")
            if isinstance(least := part.get("minLength"), int | float):
                check_at_most(int(least), MAX_REQUIRED_LENGTH, "characters that a string requires")
            if isinstance(part.get("pattern"), str):
                patterns.add(part["pattern"])
            if isinstance(part.get("patternProperties"), dict):
                patterns.update(part["patternProperties"])
            parts += 1 + (len(part["enum"]) if isinstance(part.get("enum"), list) else 0)
    check_at_most(properties, MAX_PROPERTIES, "properties")
    check_at_most(parts, MAX_SCHEMA_PARTS, "subschemas and enum values")
    check_at_most(sum(map(len, patterns)), MAX_GRAMMAR_CHARACTERS, "characters of patterns")
    for pattern in patterns:
        check_pattern(pattern)
    for schema in schemas:
        check_at_most(_depth(schema), MAX_SCHEMA_DEPTH, "levels of nesting and `$ref`")


def check_lark(text: str) -> None:
    rules, schemas = read_lark(text)
    check_at_most(len(rules), MAX_GRAMMAR_RULES, "rules")
    check_schemas(schemas)
    references = {name: rules.keys() & body for name, body in rules.items()}
    lengths = {}
    weights = {}
    for token in {token for body in rules.values() for token in body if token[0] in '"/'}:
        lengths[token] = check_pattern(token[1:-1]) if token[0] == "/" else len(token) - 2
    for group in groups_from_last(references):
        for name in group:
            size = size_of(rules[name], lengths)
            check_at_most(size.repeats, MAX_REPEATS, "repetitions in a rule")
            weights[name] = 1 + size.nesting
            if name.isupper():  # A terminal. llguidance limits the work on other rules itself.
                check_at_most(size.length, MAX_REQUIRED_LENGTH, "characters that a rule requires")
                lengths[name] = size.length
    check_at_most(longest_path(references, weights), MAX_GRAMMAR_DEPTH, "levels of rules within rules")


def _depth(root: Any) -> int:
    """Return an upper bound on how deep a compiler gets that follows each `$ref` once."""
    references: dict[str, set[str]] = {}
    weights: dict[str, int] = {}
    waiting: list[tuple[str, Any]] = [("#", root)]
    visited = 0
    while waiting:
        name, target = waiting.pop()
        if name in references:
            continue
        references[name] = set()
        weights[name] = 0
        level: list[Schema] = [target] if isinstance(target, dict) else []
        while level:
            weights[name] += 1
            visited += len(level)
            check_at_most(visited, 4 * MAX_SCHEMA_PARTS, "subschemas, counting again those that a `$ref` names")
            for part in level:
                if isinstance(reference := part.get("$ref"), str):
                    references[name].add(reference)
                    waiting.append((reference, resolve(root, reference)))
            level = [child for part in level for child in children(part, with_definitions=False)]
    return longest_path(references, weights)
