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

AnyBody = TypeVar("AnyBody", bound=Body)


@cache
def field_names(body_class: type[Body]) -> frozenset[str]:
    return frozenset(body_class.model_fields)


def check_body(body_class: type[AnyBody], body: dict[str, Any]) -> AnyBody:
    """Return the checked body. Nulls are dropped, and so are unknown fields that cannot change the answer."""
    known = field_names(body_class)
    given = {
        name: value
        for name, value in body.items()
        if value is not None and (name in known or not (name in HARMLESS or value in NEUTRAL.get(name, ())))
    }
    try:
        return body_class.model_validate(given)
    except ValidationError as error:
        raise _explain(error, body_class) from None


def _explain(error: ValidationError, body_class: type[Body]) -> BadRequest:
    problem = first_problem(error.errors(), body_class)
    field = problem.path
    if problem.kind == "missing":
        return missing(field)
    if problem.kind == "invalid":
        return BadRequest(problem.message(f"`{field}`"), field)
    remedy = did_you_mean(field, body_class.model_fields, cutoff=NEARLY_EQUAL) or "remove it."
    remedy = next((text for pattern, text in _REMEDIES.items() if re.fullmatch(pattern, field)), remedy)
    if field in body_class.own_names:
        remedy = f"here it is `{body_class.own_names[field]}`."
    return BadRequest(f"`{field}` is not supported; {remedy}", field, "unsupported_parameter")


def missing(field: str) -> BadRequest:
    return BadRequest(f"`{field}` is missing; add it.", field, "missing_required_parameter")
