"""Reads YAML as JSON's values, and remembers the line of each, so that a mistake can be reported with it."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from warmbatch_worker.errors import Refused

Place = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)

_MOST_VALUES = 200_000  # Aliases can unfold a small file beyond any memory.
_TAG = "tag:yaml.org,2002:"
# YAML 1.2's rules. By PyYAML's own, the country NO would be false and 2:30 would be 150.
_SCALARS: dict[str, tuple[str, Any]] = {
    "null": ("~|null|Null|NULL|", lambda _: None),
    "bool": ("true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true"),
    "int": (r"[-+]?(0|[1-9][0-9_]{0,30})", lambda text: int(text.replace("_", ""))),
    "float": (r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]{1,2})?", float),
    "merge": ("<<", str),
}


class Mistake(Refused):
    def __init__(self, message: str, *place: str | int) -> None:
        super().__init__(message)
        self.place = place


@contextmanager
def at(*place: str | int) -> Iterator[None]:
    """A refusal in the block is about what is at this place."""
    try:
        yield
    except Refused as error:
        raise Mistake(str(error), *place, *getattr(error, "place", ())) from error.__cause__


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is not yaml.ScalarNode:
            return super().resolve(kind, value, implicit)
        fitting = (name for name, (pattern, _) in _SCALARS.items() if implicit[0] and re.fullmatch(pattern, value))
        return _TAG + next(fitting, "str")


class YamlFile:
    def __init__(self, name: str, text: str) -> None:
        self._name = name
        self._lines: dict[Place, int] = {(): 1}
        try:
            root = yaml.compose(text, _Loader)
            self.value: Any = None if root is None else self._build(root, ())
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            message = f"This is not valid YAML ({error.problem}); indent with spaces, and quote text that has : or {{."
            raise self._refusal(line, message) from None
        except yaml.reader.ReaderError as error:
            raise self._refusal(text.count("\n", 0, error.position) + 1, "It has a control character.") from None
        except RecursionError:
            raise Refused(f"{name} is nested too deeply, or an alias holds itself; flatten it.") from None

    @contextmanager
    def with_lines(self) -> Iterator[None]:
        try:
            yield
        except Mistake as mistake:
            place: Place = ()
            for step in mistake.place:  # A short form lacks some of the levels.
                place = (*place, step) if (*place, step) in self._lines else place
            raise self._refusal(self._lines[place], str(mistake)) from mistake.__cause__

    def _refusal(self, line: int, message: str) -> Refused:
        return Refused(f"{self._name}, line {line}: {message}")

    def _build(self, node: yaml.Node, place: Place) -> Any:
        line, kind = node.start_mark.line + 1, node.tag.removeprefix(_TAG)
        self._lines.setdefault(place, line)
        if len(self._lines) > _MOST_VALUES:
            raise self._refusal(line, f"It has more than {_MOST_VALUES:,} values; put long lists in a table.")
        if isinstance(node, yaml.SequenceNode) and kind == "seq":
            return [self._build(item, (*place, number)) for number, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode) and kind == "map":
            return self._mapping(node, place)
        if isinstance(node, yaml.ScalarNode) and kind == "str":
            return self._text(node)
        if isinstance(node, yaml.ScalarNode) and kind in _SCALARS and re.fullmatch(_SCALARS[kind][0], node.value):
            return _SCALARS[kind][1](node.value)
        raise self._refusal(line, f"The tag {node.tag} is not allowed; remove it.")

    def _mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise self._refusal(line, 'A template that starts with {{ must be in quotes, as in "{{ text }}".')
            if (name := self._text(key)) in own:
                raise self._refusal(line, f"The key `{name}` is there twice; keep one.")
            self._lines[*place, name] = line
            built = self._build(value, (*place, name))
            if key.tag == f"{_TAG}merge" and isinstance(built, dict):
                merged |= built
            else:
                own[name] = built
        return merged | own

    def _text(self, node: yaml.Node) -> str:
        try:
            return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16"))
        except UnicodeDecodeError:
            raise self._refusal(node.start_mark.line + 1, "It escapes half a character; write the whole.") from None


def checked(kind: type[Model], given: Any) -> Model:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problems = error.errors(include_url=False)
    # An unknown key is often the misspelling of one that is then reported missing.
    problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
    place = [step for step in problem["loc"] if step != "[key]"]
    name = next((f"`{step}`" for step in reversed(place) if isinstance(step, str)), "The file")
    if problem["type"] == "extra_forbidden":
        known = _keys_at(kind, place[:-1])
        near = difflib.get_close_matches(str(place[-1]), known, n=1)
        remedy = f"did you mean `{near[0]}`?" if near else f"the keys here are {', '.join(known)}."
        raise Mistake(f"There is no key {name}; {remedy}", *place)
    if problem["type"] == "missing":
        raise Mistake(f"{name} is missing; add it.", *place)
    rule = "should have keys and values" if problem["type"] == "model_type" else problem["msg"]
    rule = re.sub("^(Value error,|Input|String|List|Dictionary) | after validation.*", "", rule)
    shown = "" if isinstance(problem["input"], dict) else f", but is {problem['input']!r:.60}"
    raise Mistake(f"{name} {rule}{shown}.", *place)


def _keys_at(kind: type[BaseModel], place: list[str | int]) -> list[str]:
    for step in place:
        if field := kind.model_fields.get(str(step)):
            kind = next(_models_in(field.annotation), kind)
    return list(kind.model_fields)


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
