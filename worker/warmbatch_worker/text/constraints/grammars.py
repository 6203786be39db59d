"""A row's constraint and tools as one llguidance grammar. It needs no model, so a submitter can check one too."""

import json
import re
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from warmbatch_worker.errors import first_line
from warmbatch_worker.request import Constraint, Tools
from warmbatch_worker.text.constraints import limits
from warmbatch_worker.text.constraints.error_messages import plain_cause, unusable
from warmbatch_worker.text.constraints.narrowing import narrowed
from warmbatch_worker.text.constraints.schemas import Schema, subschemas
from warmbatch_worker.text.tools import CallStyle

# High enough for all that `limits` lets through. The defaults stop at 2,000 alternatives.
PARSER_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=50_000,
    step_max_items=500_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=4_000_000,
    verbose_errors=False,
)


def grammar_of(constraint: Constraint | None, tools: Tools | None, style: CallStyle | None) -> str:
    """Return the llguidance grammar of a constraint and tools. Raise `BadRequest` if they cannot be enforced."""
    try:
        _check_limits(constraint, tools)
        if tools:
            assert style
            return llguidance.grammar_from("lark", _with_calls(constraint, tools, style))
        assert constraint
        match constraint.kind:
            case "json":
                return llguidance.grammar_from("json", _schema(json.loads(constraint.text), constraint.whitespace))
            case "regex":
                return llguidance.grammar_from("regex", _with_ascii_digits(constraint.text))
            case "choice":  # As one terminal, the choices cost the parser no more than a single one.
                choices = (json.dumps(choice, ensure_ascii=False) for choice in json.loads(constraint.text))
                return llguidance.grammar_from("lark", f"start: CHOICE\nCHOICE: {' | '.join(choices)}")
            case "grammar":
                return llguidance.grammar_from("lark", _as_lark(constraint.text))
    except RecursionError:
        raise unusable("it is nested too deeply", bool(tools)) from None
    except (TypeError, OverflowError):
        raise unusable("a keyword of the schema has a value of the wrong type", bool(tools)) from None
    except ValueError as error:
        raise unusable(first_line(error), bool(tools)) from None


def check_constraint(constraint: Constraint) -> None:
    """Raise `BadRequest` if it is past a limit, or if no model could be held to it."""
    grammar = grammar_of(constraint, None, None)
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0, limits=PARSER_LIMITS)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise unusable(plain_cause(matcher.get_error()), has_tools=False)


def after_a_space(grammar: str) -> str:
    """Return a grammar for a space and then the given one."""
    return _within('start: " " @answer', grammar)


def without_forcing(grammar: str) -> str:
    """Return the grammar with the model choosing every token, even where only one text can follow.

    llguidance tokenizes such text itself, and would take the spelling of a special token for that token.
    """
    return _within('%llguidance {"no_forcing": true}\nstart: @answer', grammar)


def _within(outer: str, grammar: str) -> str:
    """Return the outer grammar, in which `@answer` stands for the other."""
    first, *others = json.loads(grammar)["grammars"] if grammar.startswith("{") else [{"lark_grammar": grammar}]
    name = f"answer_{len(others)}"
    return json.dumps(
        {"grammars": [{"lark_grammar": outer.replace("@answer", f"@{name}")}, first | {"name": name}, *others]}
    )


def parameters_of(function: dict[str, Any]) -> Schema:
    return {"type": "object"} | (function.get("parameters") or {"properties": {}})


def literals_of(constraint: Constraint) -> list[str]:
    """Return the texts among which the constraint lets a model choose."""
    if constraint.kind == "choice":
        return list(json.loads(constraint.text))
    values: list[Any] = []
    for part in subschemas(json.loads(constraint.text) if constraint.kind == "json" else None):
        values.append(part.get("const"))
        for listed in (part.get("enum"), part.get("properties")):
            if isinstance(listed, list | dict):
                values += listed
    return [value for value in values if isinstance(value, str)]


def _check_limits(constraint: Constraint | None, tools: Tools | None) -> None:
    schemas = [parameters_of(function) for function in tools.functions] if tools else []
    characters = sum(len(json.dumps(schema)) for schema in schemas) + (len(constraint.text) if constraint else 0)
    limits.check_at_most(characters, limits.MAX_CHARACTERS, "characters")
    match constraint:
        case Constraint("json", text):
            schemas.append(json.loads(text))
        case Constraint("regex", text):
            limits.check_pattern(text)
        case Constraint("choice", text):
            choices = json.loads(text)
            limits.check_at_most(len(choices), limits.MAX_CHOICES, "choices")
            limits.check_at_most(max(map(len, choices)), limits.MAX_REQUIRED_LENGTH, "characters in a choice")
        case Constraint("grammar", text):
            limits.check_at_most(len(text), limits.MAX_GRAMMAR_CHARACTERS, "characters")
            limits.check_at_most(text.count("::="), limits.MAX_GRAMMAR_RULES, "rules")
    limits.check_schemas(schemas)


def _as_lark(grammar: str) -> str:
    try:
        lark = any_to_lark(grammar)
    except RecursionError:
        raise
    except Exception as error:  # The converter raises the base class too.
        raise ValueError(f"it is not valid GBNF: {first_line(error)}") from None
    limits.check_lark(lark)
    return lark


def _with_ascii_digits(pattern: str) -> str:
    """Make `\\d` an ASCII digit; in Rust it is one of any script. Rust's classes nest, so this works within one."""
    return re.sub(r"\\.", lambda escape: "[0-9]" if escape[0] == r"\d" else escape[0], pattern)


def _schema(schema: Schema, whitespace: str | None = None) -> str:
    """Return the narrowed schema with our rule for whitespace.

    By default one space follows each comma and colon, as models write it, and there is no other. So none can run on.
    """
    if whitespace:
        limits.check_pattern(whitespace)
        whitespace = whitespace.replace(r"\s", r"[ \t\r\n]")  # JSON has no others.
    item, key = (", ", ": ") if whitespace is None else (f"(?:{whitespace}){sign}(?:{whitespace})" for sign in ",:")
    options = {"whitespace_flexible": False, "item_separator": item, "key_separator": key}
    return json.dumps(narrowed(schema) | {"x-guidance": options})


def _call_in_channel(functions: list[dict[str, Any]], constrain: str, message: str) -> str:
    """Return a Lark grammar for one of gpt-oss's calls, from the end of its channel's name."""
    rules = ["start: " + " | ".join(f"call_{at}" for at in range(len(functions)))]
    for at, function in enumerate(functions):
        rules.append(f"call_{at}: {json.dumps(' to=functions.' + function['name'])} format {message} arguments_{at}")
        rules.append(f"arguments_{at}: %json {_schema(parameters_of(function))}")
    return "\n".join([*rules, f'format: (" "? {constrain} "json" | " json")?'])


def _with_calls(constraint: Constraint | None, tools: Tools, style: CallStyle) -> str:
    """Return a Lark grammar for an answer with tool calls. Each schema stands alone, so its references hold."""
    special = dict(style.token_ids)
    opener, closer = (f"<[{special[text]}]>" if text in special else json.dumps(text) for text in style[:2])
    allowed = [tools.name] if tools.name else tools.allowed
    functions = [each for each in tools.functions if allowed is None or each["name"] in allowed]
    if style.is_in_channel:
        return _call_in_channel(functions, constrain=opener, message=closer)
    rules = ["call: " + " | ".join(f"call_{at}" for at in range(len(functions)))]
    for at, function in enumerate(functions):
        head = f'{{"name": {json.dumps(function["name"])}, "{style.arguments}": '
        rules.append(f'call_{at}: {json.dumps(head)} arguments_{at} "}}"')
        rules.append(f"arguments_{at}: %json {_schema(parameters_of(function))}")
    is_single = style.is_single or not tools.parallel or tools.name
    if style.is_listed:
        calls = '" "? "[" call "]"' if is_single else '" "? "[" call (", " call)* "]"'
    elif style.opener:
        calls = f'"\\n" call "\\n" {closer}'
        if not is_single:
            calls += f' ("\\n" {opener} {calls})*'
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
        rules.append("TEXT: /(?s:.*)/")
        if style.opener not in special:
            rules.append(f"lead[lazy]: TEXT {opener}")
    return "\n".join([f"start: {' | '.join(starts)}", f"calls: {calls}", *rules])
