"""The one translator of pydantic's errors into sentences that name the cause and the fix.

`first_problem` picks the error to report. The caller says how its user spells a name: as a flag, a keyword or a key.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from pydantic import BaseModel

from warmbatch.validation.suggestions import SIMILAR, backticked, did_you_mean

Location = tuple[str | int, ...]  # The keys and list indexes that lead to a value.

_MAX_SHOWN_CHARACTERS = 60
_MAX_NAME_CHARACTERS = 99


@dataclass(frozen=True)
class FieldProblem:
    """What is wrong with one field."""

    kind: Literal["missing", "unknown", "invalid"]
    location: Location
    rule: str  # It follows the field's name in a sentence, as "should be greater than 0" does.
    value: Any
    known_names: tuple[str, ...]  # The fields that are allowed beside an unknown one.

    @property
    def path(self) -> str:
        """Return the whole location as in `tools[0].name`."""
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.location)
        return "".join(steps).removeprefix(".")[:_MAX_NAME_CHARACTERS]

    @property
    def key(self) -> str | None:
        """Return the innermost key of the location, or None if the problem is with the whole value."""
        return next((step for step in reversed(self.location) if isinstance(step, str)), None)

    def suggestion(self, *, spell: Callable[[str], str] = backticked, cutoff: float = SIMILAR) -> str | None:
        """Return "did you mean X?" for an unknown field, or None if no known name is close."""
        return did_you_mean(self.key or "", self.known_names, spell=spell, cutoff=cutoff)

    def message(
        self,
        subject: str,
        *,
        noun: str = "field",
        spell: Callable[[str], str] = backticked,
        otherwise: str = "remove it.",
        show_value: bool = True,
    ) -> str:
        """Return the sentence for the user.

        `subject` is the field as the user wrote it, such as `--max-tokens`. The next three are for an unknown field:
        `noun` says what a field is called, `spell` writes the suggested name, and `otherwise` is the fix when no name
        is close. `show_value` is False where the value may be a secret.
        """
        if self.kind == "missing":
            return f"{subject} is missing; add it."
        if self.kind == "unknown":
            return f"There is no {noun} {subject}; {self.suggestion(spell=spell) or otherwise}"
        if show_value:
            return f"{subject} {self.rule}, but is {show(self.value)}."
        return f"{subject} {self.rule}."


def first_problem(
    errors: Sequence[Mapping[str, Any]], model: type[BaseModel] | None = None, *, mapping: str = "a JSON object"
) -> FieldProblem:
    """Return the problem to report of those in `ValidationError.errors()`.

    `model` supplies the names to suggest. `mapping` is what the user's language calls keys with their values.
    """
    # An unknown field is often the misspelling of one that is then reported missing.
    error = next((error for error in errors if error["type"] == "extra_forbidden"), errors[0])
    location = tuple(step for step in error["loc"] if step != "[key]")
    kinds: dict[str, Literal["missing", "unknown"]] = {"missing": "missing", "extra_forbidden": "unknown"}
    return FieldProblem(
        kind=kinds.get(error["type"], "invalid"),
        location=location,
        rule=_rule(error, mapping),
        value=error.get("input"),
        known_names=_names_at(model, location[:-1]) if model else (),
    )


def show(value: Any) -> str:
    """Return a value as short JSON for a message."""
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):  # A Python caller can pass any object.
        text = repr(value)
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else text[: _MAX_SHOWN_CHARACTERS - 3] + "..."


def _rule(error: Mapping[str, Any], mapping: str) -> str:
    text: str = error["msg"]
    if error["type"] in ("model_type", "model_attributes_type"):  # pydantic would name the Python class.
        return f"should be {mapping}"
    if error["type"] == "value_error":  # Our own validators raise a rule that needs no rewording.
        return text.removeprefix("Value error, ")
    if rule := re.match(r"\w+ (should .*?)(?: after validation.*)?$", text, re.DOTALL):
        return rule[1]
    return f"is not valid ({text[0].lower()}{text[1:]})"


def _names_at(model: type[BaseModel], location: Location) -> tuple[str, ...]:
    """Return the field names of the nested model that the location leads to."""
    for step in location:
        if field := model.model_fields.get(str(step)):
            model = next(_models_in(field.annotation), model)
    return tuple(field.alias or name for name, field in model.model_fields.items())


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
