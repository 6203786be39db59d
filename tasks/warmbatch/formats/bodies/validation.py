"""Checks a request's body, and says in plain words what is wrong with it."""

import re
from functools import cache
from typing import Any, TypeVar

from pydantic import ValidationError

from warmbatch.formats.bodies.base import HARMLESS, NEUTRAL, Body
from warmbatch.validation.problems import first_problem
from warmbatch.validation.suggestions import NEARLY_EQUAL, did_you_mean
from warmbatch_worker.errors import BadRequest

_REMEDIES = {
    r"response_format\.json_schema\..*": "put the schema under `json_schema.schema`.",
    r"tools\[\d+\]\.\w+": "put the name and the parameters under `function`.",
    "functions|function_call": "use `tools` and `tool_choice`.",
    "previous_response_id|conversation": "no state is kept, so put the earlier turns in `input`.",
}
_IN_RESPONSES = {"messages": "input", "max_tokens": "max_output_tokens", "max_completion_tokens": "max_output_tokens"}

Kind = TypeVar("Kind", bound=Body)


@cache
def field_names(kind: type[Body]) -> frozenset[str]:
    return frozenset(kind.model_fields)


def check_body(kind: type[Kind], body: dict[str, Any]) -> Kind:
    known = field_names(kind)
    asked = {
        name: value
        for name, value in body.items()
        if value is not None and (name in known or not (name in HARMLESS or value in NEUTRAL.get(name, ())))
    }
    try:
        return kind.model_validate(asked)
    except ValidationError as error:
        raise _explain(error, kind) from None


def _explain(error: ValidationError, kind: type[Body]) -> BadRequest:
    problem = first_problem(error.errors(), kind)
    field = problem.path
    if problem.kind == "missing":
        return missing(field)
    if problem.kind == "invalid":
        return BadRequest(problem.message(f"`{field}`"), field)
    remedy = did_you_mean(field, kind.model_fields, cutoff=NEARLY_EQUAL) or "remove it."
    remedy = next((text for pattern, text in _REMEDIES.items() if re.fullmatch(pattern, field)), remedy)
    if _IN_RESPONSES.get(field) in kind.model_fields and "instructions" in kind.model_fields:
        remedy = f"here it is `{_IN_RESPONSES[field]}`."
    return BadRequest(f"`{field}` is not supported; {remedy}", field, "unsupported_parameter")


def missing(field: str) -> BadRequest:
    return BadRequest(f"`{field}` is missing; add it.", field, "missing_required_parameter")
