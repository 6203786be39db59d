"""Checks a request's body, and says in plain words what is wrong with it."""

import difflib
import json
import re
from functools import cache
from typing import Any, TypeVar

from pydantic import ValidationError

from warmbatch.formats.openai.bodies import HARMLESS, NEUTRAL, Body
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
    problems = error.errors(include_url=False)
    # An unknown field is often the misspelling of one that is then reported missing.
    problem = next((problem for problem in problems if problem["type"] == "extra_forbidden"), problems[0])
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"] if step != "[key]")
    field = "".join(steps)[1:100]
    if problem["type"] == "missing":
        return missing(field)
    if problem["type"] == "extra_forbidden":
        near = difflib.get_close_matches(field, kind.model_fields, n=1, cutoff=0.85)
        remedy = f"did you mean `{near[0]}`?" if near else "remove it."
        remedy = next((text for start, text in _REMEDIES.items() if re.fullmatch(start, field)), remedy)
        if _IN_RESPONSES.get(field) in kind.model_fields and "instructions" in kind.model_fields:
            remedy = f"here it is `{_IN_RESPONSES[field]}`."
        return BadRequest(f"`{field}` is not supported; {remedy}", field, "unsupported_parameter")
    rule = "should be a JSON object" if problem["type"] == "model_type" else problem["msg"].partition(" ")[2]
    rule = rule.partition(" after validation")[0]
    return BadRequest(f"`{field}` {rule}, but is {shown(problem['input'])}.", field)


def missing(field: str) -> BadRequest:
    return BadRequest(f"`{field}` is missing; add it.", field, "missing_required_parameter")


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:57] + "..."
