"""The fields that constrain an answer, in OpenAI's and vLLM's spellings, and those for tools."""

import json
import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from warmbatch.formats.bodies.fields import Nested, Strict
from warmbatch.validation.json_text import parse_json
from warmbatch.validation.suggestions import NEARLY_EQUAL, did_you_mean
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Constraint, Tools
from warmbatch_worker.text.constraints.limits import MAX_CHARACTERS

_Choices = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]
_Kind = Literal["json", "regex", "choice", "grammar"]
_ANY_OBJECT = {"type": "object"}
_MAX_TOOLS = 512
_KEYWORDS = {"type", "properties", "required", "items", "enum", "const", "anyOf", "oneOf", "allOf", "not", "$ref"}
_KEYWORDS |= {"additionalProperties", "patternProperties", "prefixItems", "pattern", "format"}
_LIKE_KEYWORDS = {"minProperties", "maxProperties"}  # They are no misspellings, though close to `properties`.
_ANNOTATIONS = {"$schema", "$id", "$comment", "$defs", "definitions", "title", "description"}
_SPACE = r"(?:[ \t\r\n]|\\[nrts ]|\\x(?:20|09|0[aAdD]))"
_ONLY_WHITESPACE = re.compile(rf"(?:{_SPACE}|\[{_SPACE}+\]|[()|?*+]|\{{\d+(?:,\d*)?\}})*")


class NamedSchema(Nested):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # A schema is always enforced.
    content: dict[str, Any] | None = Field(None, alias="schema")  # Without one, any object will do.


class ResponseFormat(Nested):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Nested):
    json_: Any = Field(None, alias="json")
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    json_object: bool | None = None
    whitespace_pattern: str | None = None
    # vLLM's switches, with the values that ask for what is done anyway.
    disable_fallback: bool = False
    disable_any_whitespace: bool = False
    disable_additional_properties: Literal[False] = False


class _GivenConstraint(NamedTuple):
    field: str
    kind: _Kind
    value: Any


class ConstraintFields(Strict):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def constraint(self) -> Constraint | None:
        """Return the one constraint that the fields ask for, if any."""
        outputs = self.structured_outputs or _NO_OUTPUTS
        given = self._given_constraints(outputs)
        whitespace = outputs.whitespace_pattern
        if whitespace is None:
            whitespace = self.guided_whitespace_pattern
        if len(given) > 1:
            first, second = given[0].field, given[1].field
            raise BadRequest(f"`{first}` and `{second}` cannot be combined; leave one out.", second)
        if whitespace is not None and [each.kind for each in given] != ["json"]:
            raise BadRequest("A whitespace pattern is for JSON; add a schema, or remove it.", "structured_outputs")
        if whitespace and not _ONLY_WHITESPACE.fullmatch(whitespace):
            raise BadRequest("A whitespace pattern may match only spaces, tabs and line breaks.", "structured_outputs")
        if not given:
            return None
        field, kind, value = given[0]
        if kind == "json":
            value = _parsed(value, field)
            if not isinstance(value, dict):
                raise BadRequest(f"`{field}` must be a JSON schema, as an object or as its text.", field)
            _check_is_schema(value, field)
        return Constraint(kind, _text_of(value, field), whitespace)

    def _given_constraints(self, outputs: StructuredOutputs) -> list[_GivenConstraint]:
        spellings: list[tuple[str, _Kind, Any]] = [
            ("guided_json", "json", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
            ("structured_outputs.json", "json", outputs.json_),
            ("structured_outputs.regex", "regex", outputs.regex),
            ("structured_outputs.choice", "choice", outputs.choice),
            ("structured_outputs.grammar", "grammar", outputs.grammar),
            ("structured_outputs.json_object", "json", _ANY_OBJECT if outputs.json_object else None),
            ("response_format", "json", self.response_format and _schema_of(self.response_format)),
        ]
        return [_GivenConstraint(field, kind, value) for field, kind, value in spellings if value is not None]


_NO_OUTPUTS = StructuredOutputs.model_validate({})


def _text_of(value: Any, field: str) -> str:
    """Return a constraint as text. One that is too large fails here, so that no job stores it."""
    try:
        text = value if isinstance(value, str) else json.dumps(value)
    except RecursionError:
        raise BadRequest(f"`{field}` is nested too deeply; flatten it.", field) from None
    if len(text) > MAX_CHARACTERS:
        raise BadRequest(f"`{field}` has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.", field)
    return text


def _schema_of(form: ResponseFormat) -> dict[str, Any] | None:
    if (form.type == "json_schema") != (form.json_schema is not None):
        raise BadRequest('`response_format` takes `json_schema` if its type is "json_schema".', "response_format")
    if form.json_schema and form.json_schema.content is not None:
        return form.json_schema.content
    return None if form.type == "text" else _ANY_OBJECT


def _check_is_schema(schema: dict[str, Any], field: str) -> None:
    """Refuse a schema with mistaken keys. Unknown keys mean nothing, so it would allow any answer."""
    for key in schema.keys() - _KEYWORDS - _LIKE_KEYWORDS:
        if suggestion := did_you_mean(key, _KEYWORDS, cutoff=NEARLY_EQUAL):
            raise BadRequest(f"The schema has the unknown key `{key}`; {suggestion}", field)
    if schema.keys() - _ANNOTATIONS and not schema.keys() & _KEYWORDS:
        example = '{"type": "object", "properties": {…}}'
        remedy = "give only what is under its `schema`" if "schema" in schema else f"write it as {example}"
        raise BadRequest(f"The schema would allow any answer; {remedy}.", field)


def _parsed(value: Any, field: str) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except BadRequest:
        raise BadRequest(f"`{field}` is not valid JSON; correct it.", field) from None


class Function(Nested):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Nested):
    type: Literal["function"] = "function"
    function: Function


class ToolFields(Strict):
    tools: Annotated[list[Tool], Field(max_length=_MAX_TOOLS)] | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True

    def callable_tools(self, constraint: Constraint | None) -> Tools | None:
        functions = [tool.function.model_dump(exclude_none=True, exclude={"strict"}) for tool in self.tools or []]
        if functions:
            _text_of(functions, "tools")
        names = [function["name"] for function in functions]
        if len(set(names)) < len(names):
            raise BadRequest("Two of `tools` have the same name; give each its own.", "tools")
        match self.tool_choice:
            case "none":
                return None
            case "auto" if not functions:
                return None
            case "auto" | "required" as choice if functions:
                tools = Tools(functions, choice, parallel=self.parallel_tool_calls)
            case {"type": "function", "function": {"name": str(name)}} if name in names:
                tools = Tools(functions, "required", name)
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*listed]}}:
                allowed = [_allowed_name(tool, names) for tool in listed]
                if not allowed and mode == "auto":
                    return None
                if not allowed:
                    raise BadRequest("`tool_choice` requires a call and allows no tool; list one.", "tool_choice")
                tools = Tools(functions, mode, parallel=self.parallel_tool_calls, allowed=allowed)
            case _:
                message = '`tool_choice` must be "none", "auto", or with `tools`, "required" or one of their functions.'
                raise BadRequest(message, "tool_choice")
        if constraint and constraint.kind != "json":
            raise BadRequest("`tools` can be combined only with a JSON constraint; leave one out.", "tools")
        return tools


def _allowed_name(tool: Any, names: list[str]) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)} if name in names:
            return name
    raise BadRequest("`tool_choice` allows a tool that is not among `tools`; add it there.", "tool_choice")
