"""A row's constraint and tools as one llguidance grammar. It needs no model, so a submitter can check one too."""

import json
from typing import Any

import llguidance

from warmbatch_worker.errors import BadRequest, first_line
from warmbatch_worker.request import Constraint, Tools
from warmbatch_worker.text.tools import CallStyle

_OPEN_TO_MORE = {"additionalProperties", "patternProperties", "minProperties", "unevaluatedProperties"}
_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_SCHEMA_PARTS = ("items", "prefixItems", "anyOf", "additionalProperties")


def grammar_of(constraint: Constraint | None, tools: Tools | None, style: CallStyle | None) -> str:
    try:
        if tools:
            assert style
            return llguidance.grammar_from("lark", _with_calls(constraint, tools, style))
        assert constraint
        if constraint.kind == "json":
            return llguidance.grammar_from("json", _schema(json.loads(constraint.text), constraint.whitespace))
        return llguidance.grammar_from(constraint.kind, constraint.text)
    except ValueError as error:
        raise unusable(str(error), tools) from None


def check_constraint(constraint: Constraint) -> None:
    is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar_of(constraint, None, None))
    if is_error:
        raise unusable(messages[0], None)


def unusable(cause: str, tools: Tools | None) -> BadRequest:
    subject, field = ("A tool's parameters", "tools") if tools else ("The constraint", "structured_outputs")
    cause = next((line[6:] for line in cause.splitlines() if line.startswith("error:")), cause)  # Below a regex.
    return BadRequest(f"{subject} cannot be enforced ({first_line(ValueError(cause))}); change that part.", field)


def _schema(schema: Any, whitespace: str | None = None) -> str:
    """One space follows each comma and colon, as models write it, and there is no other. So none can run on."""
    whitespace = whitespace and whitespace.replace(r"\s", r"[ \t\r\n]")  # JSON has no others.
    item, key = (", ", ": ") if whitespace is None else (f"(?:{whitespace}){sign}(?:{whitespace})" for sign in ",:")
    options = {"whitespace_flexible": False, "item_separator": item, "key_separator": key}
    closed = schema if _combines_objects(schema) else _closed(schema)
    return json.dumps(closed | {"x-guidance": options})


def _closed(schema: Any) -> Any:
    """An object ends with its properties unless it says otherwise. Any such answer satisfies the schema as given."""
    if isinstance(schema, list):
        return [_closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    closed = schema | {key: _closed(schema[key]) for key in _SCHEMA_PARTS if key in schema}
    for key in _SCHEMA_MAPS:
        if isinstance(schema.get(key), dict):
            closed[key] = {name: _closed(each) for name, each in schema[key].items()}
    listed, required = schema.get("properties"), schema.get("required", [])
    names_all = isinstance(listed, dict) and isinstance(required, list) and all(str(r) in listed for r in required)
    if names_all and not _OPEN_TO_MORE & schema.keys():
        return {"type": "object"} | closed | {"additionalProperties": False}
    return closed


def _combines_objects(schema: Any) -> bool:
    """Then closing one object could contradict another, or change which of several an answer matches."""
    if not isinstance(schema, dict):
        return isinstance(schema, list) and any(map(_combines_objects, schema))
    is_mixed = {"anyOf", "$ref"} & schema.keys() and {"properties", "required"} & schema.keys()
    return bool(is_mixed or {"allOf", "oneOf"} & schema.keys()) or any(map(_combines_objects, schema.values()))


def _with_calls(constraint: Constraint | None, tools: Tools, style: CallStyle) -> str:
    """In Lark. Each tool's schema stands alone, so that its own references hold."""
    special = dict(style.token_ids)
    opener, closer = (f"<[{special[text]}]>" if text in special else json.dumps(text) for text in style[:2])
    functions = [each for each in tools.functions if tools.name in (None, each["name"])]
    rules = ["call: " + " | ".join(f"call_{at}" for at in range(len(functions)))]
    for at, function in enumerate(functions):
        head = f'{{"name": {json.dumps(function["name"])}, "{style.arguments}": '
        parameters = {"type": "object"} | (function.get("parameters") or {"properties": {}})
        rules += [f'call_{at}: {json.dumps(head)} arguments_{at} "}}"', f"arguments_{at}: %json {_schema(parameters)}"]
    is_single = style.is_single or not tools.parallel or tools.name
    if style.is_listed:
        calls = '" "? "[" call ' + '(", " call)* ' * (not is_single) + '"]"'
    elif style.opener:
        calls = f'"\\n" call "\\n" {closer}'
        calls += f' ("\\n" {opener} {calls})*' * (not is_single)
    else:
        calls = "call"
    first = f"{opener} calls" if style.opener else "calls"
    if tools.choice == "required":
        starts = [first]
    elif constraint:
        starts = [first, "answer"]
        rules.append(f"answer: %json {_schema(json.loads(constraint.text), constraint.whitespace)}")
    elif not style.opener:
        starts = [first, "/[^{](?s:.*)/"]
    else:
        starts = ["TEXT", f"TEXT {first}" if style.opener in special else "lead calls"]
        rules += ["TEXT: /(?s:.*)/", *[f"lead[lazy]: TEXT {opener}"] * (style.opener not in special)]
    return "\n".join([f"start: {' | '.join(starts)}", f"calls: {calls}", *rules])
