"""The one reader of YAML, for recipes, schedules, `--config` and the teams file.

It gives JSON's values, and remembers the line of each, so that a mistake can be reported with it.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver

from warmbatch.validation.problems import first_problem
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import BadOption

Place = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)

# Aliases can unfold a small file beyond any memory, so these count what is unfolded.
_MAX_VALUES = 200_000
_MAX_CHARACTERS = 64 * 2**20
_MAX_DEPTH = 100
_TOO_DEEP = f"It is nested more than {_MAX_DEPTH} deep, or an alias holds itself; flatten it."
_TAG = "tag:yaml.org,2002:"


class ConfigError(Refused):
    """A value in a file is wrong. `place` is the keys and list indexes that lead to it."""

    def __init__(self, message: str, *place: str | int) -> None:
        super().__init__(message)
        self.place = place


@contextmanager
def at(*place: str | int) -> Iterator[None]:
    """Turn a refusal in the block into a `ConfigError` about the value at this place."""
    try:
        yield
    except Refused as error:
        inner = (error.option,) if isinstance(error, BadOption) else getattr(error, "place", ())
        raise ConfigError(str(error), *place, *inner) from error.__cause__


class _Resolver(VersionedResolver):
    """Reads a file that declares `%YAML 1.1` as 1.2 too, as the specification asks."""

    @property
    def processing_version(self) -> tuple[int, int]:
        return 1, 2


class YamlFile:
    """A parsed file.

    With `as_written`, every scalar is the text that the file has, except that a key's null value is None.
    With `has_secrets`, no message quotes any part of the file.
    """

    def __init__(self, name: str, text: str, *, as_written: bool = False, has_secrets: bool = False) -> None:
        self._name = name
        self._as_written = as_written
        self._has_secrets = has_secrets
        self._lines: dict[Place, int] = {(): 1}
        self._values = 0
        self._characters = 0
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.Resolver = _Resolver
        self._yaml.max_depth = _MAX_DEPTH
        self._yaml.composer.warn_double_anchors = False  # YAML allows it, and the warning quotes the file.
        root = self._compose(text)
        self.value: Any = None if root is None else self._build(root, ())

    @contextmanager
    def with_lines(self) -> Iterator[None]:
        """Turn a `ConfigError` in the block into a refusal that names the file and the line."""
        try:
            yield
        except ConfigError as error:
            place: Place = ()
            for step in error.place:  # A short form lacks some of the levels.
                place = (*place, step) if (*place, step) in self._lines else place
            raise self._refusal(self._lines[place], str(error)) from error.__cause__

    def _refusal(self, line: int, message: str) -> Refused:
        return Refused(f"{self._name}, line {line}: {message}")

    def _quoted(self, detail: object) -> str:
        return "" if self._has_secrets else f" ({detail})"

    def _compose(self, text: str) -> Node | None:
        try:
            root: Node | None = self._yaml.compose(text)
        except MaxDepthExceededError as error:
            raise self._refusal(error.problem_mark.line + 1, _TOO_DEEP) from None
        except MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            remedy = "indent with spaces, and quote text that has : or {"
            raise self._refusal(line, f"This is not valid YAML{self._quoted(error.problem)}; {remedy}.") from None
        except ReaderError as error:
            raise self._refusal(text.count("\n", 0, error.position) + 1, "It has a control character.") from None
        except (AssertionError, OverflowError, ValueError):  # The library has no error of its own for these two.
            raise Refused(f"{self._name} is not valid YAML; check its %YAML line and its \\U escapes.") from None
        return root

    def _build(self, node: Node, place: Place) -> Any:
        line = node.start_mark.line + 1
        kind = str(node.tag).removeprefix(_TAG)
        self._lines.setdefault(place, line)
        self._values += 1
        if self._values > _MAX_VALUES:
            raise self._refusal(line, f"It has more than {_MAX_VALUES:,} values; put long lists in a table.")
        if len(place) > _MAX_DEPTH:
            raise self._refusal(line, _TOO_DEEP)
        if isinstance(node, SequenceNode) and kind == "seq":
            return [self._build(item, (*place, number)) for number, item in enumerate(node.value)]
        if isinstance(node, MappingNode) and kind == "map":
            return self._mapping(node, place)
        if isinstance(node, ScalarNode) and (kind == "str" or self._has_implied_tag(node)):
            return self._scalar(node, kind, is_list_item=bool(place) and isinstance(place[-1], int))
        raise self._refusal(line, f"A tag{self._quoted(node.tag)} is not allowed; remove it, or quote the text.")

    def _has_implied_tag(self, node: ScalarNode) -> bool:
        return str(node.tag) == str(self._yaml.resolver.resolve(ScalarNode, node.value, (True, False)))

    def _scalar(self, node: ScalarNode, kind: str, *, is_list_item: bool) -> Any:
        text = self._text(node)
        if self._as_written:
            return None if kind == "null" and not is_list_item else text
        # A code such as 007 or 0x1F would lose its spelling as a number, and JSON has no dates or infinity.
        is_code = kind == "int" and text.lstrip("+-").startswith("0") and text.lstrip("+-") != "0"
        if is_code or kind not in ("null", "bool", "int", "float"):
            return text
        try:
            value = self._yaml.constructor.construct_object(node)
        except (IndexError, ValueError):  # The library takes `-_` and `._` for numbers, and then finds no digit.
            return text
        return text if isinstance(value, float) and not math.isfinite(value) else value

    def _mapping(self, node: MappingNode, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, ScalarNode):
                raise self._refusal(line, 'A template that starts with {{ must be in quotes, as in "{{ text }}".')
            self._build(key, place)  # This checks its tag.
            if (name := self._text(key)) in own:
                raise self._refusal(line, f"A key{self._quoted(name)} is there twice; keep one.")
            self._lines[*place, name] = line
            built = self._build(value, (*place, name))
            if str(key.tag) != f"{_TAG}merge":
                own[name] = built
                continue
            sources = built if isinstance(built, list) else [built]
            if not all(isinstance(source, dict) for source in sources):
                raise self._refusal(line, "`<<` merges keys and values; give it an alias of some, or quote it.")
            for source in reversed(sources):  # In a list of them, the first wins.
                merged |= source
        return merged | own

    def _text(self, node: ScalarNode) -> str:
        line = node.start_mark.line + 1
        self._characters += len(node.value)
        if self._characters > _MAX_CHARACTERS:
            raise self._refusal(line, f"It has more than {_MAX_CHARACTERS:,} characters; put long texts in a table.")
        try:  # This joins the pairs of escapes that JSON writes for one character.
            return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16"))
        except UnicodeDecodeError:
            raise self._refusal(line, "It escapes half a character; write the whole.") from None


def checked(model: type[Model], given: Any) -> Model:
    """Return a file's value as the model, or raise a `ConfigError` at the place of its first problem."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problem = first_problem(error.errors(), model, mapping="a mapping of keys to values")
    message = problem.message(
        f"`{problem.key}`" if problem.key else "The file",
        noun="key",
        otherwise=f"the keys here are {', '.join(problem.known_names)}.",
        show_value=not isinstance(problem.value, dict),
    )
    raise ConfigError(message, *problem.location)
