"""Schemas as Pydantic and Zod generate them are enforced, and constraints past a limit are refused."""

import datetime
import ipaddress
import json
import random
import re
import uuid
from enum import Enum
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import llguidance
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Constraint
from warmbatch_worker.text.constraints import limits
from warmbatch_worker.text.constraints.answers import checked_answer
from warmbatch_worker.text.constraints.grammars import PARSER_LIMITS, check_constraint, grammar_of
from warmbatch_worker.text.constraints.lookarounds import plain_patterns

pytestmark = pytest.mark.main_environment_only

BYTES = llguidance.LLTokenizer("byte")


def random_answers(schema, count=8):
    """Walk the grammar a byte at a time, with a leaning to those that close something."""
    text, chance = json.dumps(schema), random.Random(0)
    start = llguidance.LLMatcher(BYTES, grammar_of(Constraint("json", text), None, None), limits=PARSER_LIMITS)
    for _ in range(count):
        matcher, written = start.deep_copy(), bytearray()
        while not matcher.is_accepting():
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            allowed = np.flatnonzero(mask[:128]).tolist()
            assert allowed, (written, matcher.get_error())
            closing = [byte for byte in allowed if byte in b'"]}@']
            written.append(chance.choice(closing if closing and chance.random() < 0.3 else allowed))
            assert matcher.consume_token(written[-1])
        yield checked_answer(written.decode(), text, "schema")


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    child: "Tree | None" = None


Tree = Annotated[Leaf | Branch, pydantic.Field(discriminator="kind")]
Colour = Enum("Colour", {"red": "red", "blue": "blue"})


@pytest.mark.parametrize(
    "kind",
    [
        Tree,
        datetime.date,
        datetime.datetime,
        datetime.time,
        pydantic.UUID4,
        pydantic.Base64Bytes,
        pydantic.SecretStr,
        pydantic.IPvAnyAddress,
        pydantic.IPvAnyNetwork,
        ipaddress.IPv6Interface,
        Fraction,
        Path,
        bytes,
        re.Pattern,
        set[bool] | None,
        set[Annotated[int, pydantic.Field(ge=0, le=2)]],
        Annotated[set[Colour], pydantic.Field(min_length=2)],
        dict[Colour, bool],
        dict[uuid.UUID, bool],
        dict[Annotated[str, pydantic.Field(max_length=2)], bool],
        dict[Annotated[str, pydantic.Field(pattern="^[a-c]+$")], bool],
    ],
    ids=lambda kind: str(kind)[:40],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")  # Of `re`, about odd patterns.
@pytest.mark.main_environment_only  # Old releases of pydantic write other schemas for some of these types.
def test_pydantic_accepts_the_answers_to_its_schemas(kind):
    model = pydantic.create_model("Answer", value=(kind, ...))
    for answer in random_answers(model.model_json_schema()):
        model.model_validate_json(answer)
        jsonschema.validate(json.loads(answer), model.model_json_schema())


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}},
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"const": 1}},
        {
            "type": "object",
            "propertyNames": {"pattern": "^[xy]+$", "minLength": 2},
            "additionalProperties": {"const": 1},
        },
        {"type": "array", "items": {"anyOf": [{"not": {}}, {"type": "boolean"}]}},
        {"type": "string", "pattern": r"^[a[\]]{3}$"},
        {"type": "string", "format": "nanoid", "pattern": "^[a-z_-]{5}$"},
        {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[ab.]*[ab]@[ab]\.[a-z]{2,}$"},
        {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?(?:\d{0,2}|(?=[\d.]{1,4}$)\d{0,2}\.\d{0,2})$"},
        {"type": "string", "pattern": r"^(?=.*[A-Z])(?=.*\d).{4,6}$"},
    ],
)
def test_answers_satisfy_schemas_in_zods_style(schema):
    answers = list(random_answers(schema))
    assert len(set(answers)) > 1
    for answer in answers:
        jsonschema.validate(json.loads(answer), schema)


patterns = st.recursive(
    st.sampled_from(["a", "b", "[^a]", ".", " ", "^", "$", r"\b", "(?<!a)"]),
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("(?:{}|{})".format, inner, inner)
        | st.builds("(?:{}){}".format, inner, st.sampled_from(["*", "?", "{1,2}"]))
        | st.builds("(?{}{})".format, st.sampled_from("=!"), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=200)
@given(patterns, patterns, st.lists(st.text("ab ", max_size=5), min_size=5, max_size=10))
def test_a_pattern_without_its_look_arounds_matches_the_same_strings(first, second, texts):
    pattern = f"^(?!{first}b){second}"
    try:
        plain = plain_patterns(pattern)
    except ValueError as error:
        assert "matches nothing" in str(error)
        plain = ["^a^"]
    assert not re.search(r"\(\?<?[=!]|\\b", "".join(plain))
    for text in texts:
        assert all(re.search(each, text) for each in plain) == bool(re.search(pattern, text))


def test_repeated_items_leave_a_set_and_no_other_array():
    numbers = {"type": "array", "items": {"type": "number"}}
    schema = {"properties": {"set": {"anyOf": [numbers | {"uniqueItems": True}, {"type": "null"}]}, "list": numbers}}
    answer = checked_answer('{"set": [2, 1, 2.0], "list": [1, 1]}', json.dumps(schema), "schema")
    assert answer == '{"set": [2, 1], "list": [1, 1]}'


@pytest.mark.parametrize(
    ("answer", "schema", "keyword"),
    [
        ("1", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ('"ab"', {"oneOf": [{"pattern": r"^\p{Ll}"}, {"pattern": "b$"}, {"pattern": "c"}]}, "oneOf"),
        ("[1, 1]", {"uniqueItems": True, "minItems": 2}, "minItems"),
        (str(2**63), {"type": "integer", "maximum": 2**63 - 1}, "maximum"),
        ('{"\\u0061": 1}', {"properties": {"a": {"type": "null"}}, "additionalProperties": True}, "type"),
    ],
)
def test_an_answer_that_its_grammar_could_not_keep_valid_fails(answer, schema, keyword):
    with pytest.raises(BadRequest, match=f"breaks the schema's `{keyword}`"):
        checked_answer(answer, json.dumps(schema), "schema")


def test_removing_a_repeated_item_changes_no_digit():
    answer = checked_answer("[0.12345678901234567890123, 1, 1, 1e999]", '{"uniqueItems": true}', "schema")
    assert answer == "[0.12345678901234567890123, 1, 1e999]"


def test_a_schema_that_the_validator_cannot_read_fails_only_its_row():
    with pytest.raises(BadRequest, match="could not be checked"):
        checked_answer('{"a": 1}', '{"propertyNames": {"type": "str"}, "minProperties": 1}', "schema")


def chain(length, last=True):
    links = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(length)}
    return json.dumps({"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": last}})


def optional(count):
    return json.dumps({"properties": {f"p{at}": {"type": "null"} for at in range(count)}})


def rules(count, body):
    return "start: R0\n" + "".join(f"R{at}: {body.format(at + 1)}\n" for at in range(count)) + f'R{count}: "a"'


ACCEPTED = {
    "int64": ("json", json.dumps({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1})),
    "float32": ("json", json.dumps({"type": "number", "minimum": -3.4028235e38, "maximum": 3.4028235e38})),
    "choices": ("choice", json.dumps([f"label {at}" for at in range(10_000)])),
    "optional": ("json", optional(2000)),
    "references": ("json", chain(limits.MAX_SCHEMA_DEPTH - 2, {"type": "null"})),
    "rules": ("grammar", rules(limits.MAX_GRAMMAR_DEPTH - 2, 'R{} "a"')),
}
REFUSED = {
    "only numbers beyond": ("json", json.dumps({"type": "integer", "minimum": 2**63})),
    "50,001 choices": ("choice", json.dumps([str(at) for at in range(50_001)])),
    "2,501 optional properties": ("json", optional(2501)),
    "1,001 levels": ("json", chain(1000)),
    "levels of nesting": ("json", chain(1000, {"$ref": "#/$defs/d0"})),
    "levels of nesting and": ("grammar", f"start: %json {chain(1000)}"),
    "levels of rules": ("grammar", rules(1500, 'R{} "a"')),
    "5,002 rules": ("grammar", rules(5000, "R{}")),
    "that a rule requires": ("grammar", rules(40, "R{0} R{0}")),
    "that a pattern requires": ("regex", "((a{1000}){1000}){1000}"),
    "that a string requires": ("json", '{"type": "string", "pattern": "^a*$", "minLength": 1000000000}'),
    "repetitions": ("regex", "a?" * 20_000),
    "limit is 2,000,000": ("json", json.dumps({"const": "a" * 2_000_000})),
    "too complex": ("json", '{"pattern": "^(?!.*a.{30}$)"}'),
    "the keyword `if`": ("json", '{"if": {"type": "null"}, "then": false}'),
    "names no part": ("json", '{"$ref": "#/$defs/absent"}'),
    "no answer satisfies it": ("json", '{"type": "integer", "minimum": 2, "maximum": 1}'),
    "may not look around": ("regex", r"\ba"),
    "unclosed group": ("regex", "(a"),
    "not valid GBNF": ("grammar", "root ::= ("),
    "unknown name": ("grammar", "start: absent"),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_large_constraints_below_the_limits_allow_a_first_token(name):
    grammar = grammar_of(Constraint(*ACCEPTED[name]), None, None)
    matcher = llguidance.LLMatcher(BYTES, grammar, limits=PARSER_LIMITS)
    matcher.consume_tokens(matcher.compute_ff_tokens())
    assert (any(matcher.compute_bitmask()), matcher.get_error()) == (True, "")


@pytest.mark.parametrize("said", REFUSED)
def test_a_refusal_names_its_cause_in_plain_words(said):
    with pytest.raises(BadRequest, match=re.escape(said)) as refusal:
        check_constraint(Constraint(*REFUSED[said]))
    assert not re.search(r"\n|::\w|Some\(|\[\"|non-verbose", str(refusal.value))


KEYWORDS = (
    "type properties required items enum const anyOf oneOf allOf not $ref $defs pattern format minItems maxItems "
    "minLength uniqueItems propertyNames patternProperties discriminator propertyName"
)
json_values = st.recursive(
    st.sampled_from([None, True, False, -1, 2, 1.5, "a", "#", "string", "array", "(?=a)"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(KEYWORDS.split()),
            inner,
            max_size=4,
        )
    ),
    max_leaves=8,
)


@settings(max_examples=150)
@given(json_values.filter(lambda value: isinstance(value, dict)))
def test_any_schema_is_enforced_or_refused(schema):
    try:
        check_constraint(Constraint("json", json.dumps(schema)))
        assert json.loads(checked_answer("[1, 1]", json.dumps(schema), "schema")) in ([1], [1, 1])
    except BadRequest as error:
        assert not re.search(r"\n|::|\w\(|\[\"", str(error))
