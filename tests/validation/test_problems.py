"""The sentences that pydantic's errors become."""

from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from warmbatch.validation.json_text import parse_json
from warmbatch.validation.problems import FieldProblem, first_problem
from warmbatch_worker.errors import BadRequest


def _even(number: int) -> int:
    if number % 2:
        raise ValueError("should be even")
    return number


class Part(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    max_tokens: Annotated[int, Field(gt=0), AfterValidator(_even)]


class Whole(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    parts: Annotated[list[Part], Field(min_length=1)]


def problem_of(given) -> FieldProblem:
    with pytest.raises(ValidationError) as raised:
        Whole.model_validate(given)
    return first_problem(raised.value.errors(), Whole)


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ([{}], "parts[0].max_tokens is missing; add it."),
        ([{"max_token": 2}], "There is no field parts[0].max_token; did you mean `max_tokens`?"),
        ([{"max_tokens": 2, "zzz": 1}], "There is no field parts[0].zzz; remove it."),
        ([{"max_tokens": 0}], "parts[0].max_tokens should be greater than 0, but is 0."),
        ([{"max_tokens": 3}], "parts[0].max_tokens should be even, but is 3."),
        ([{"max_tokens": {3}}], "parts[0].max_tokens should be a valid integer, but is {3}."),
        (["x" * 99], f'parts[0] should be a JSON object, but is "{"x" * 56}....'),
        ([], "parts should have at least 1 item, but is []."),
    ],
)
def test_a_problem_names_the_cause_and_the_fix(parts, said):
    problem = problem_of({"parts": parts})
    assert problem.message(problem.path) == said


def test_the_caller_spells_the_names():
    problem = problem_of({"part": []})
    said = problem.message("--part", noun="option", spell=lambda name: f"--{name}")
    assert said == "There is no option --part; did you mean --parts?"


def test_a_secret_value_is_left_out():
    assert problem_of({"parts": "hunter2"}).message("It", show_value=False) == "It should be a valid list."


def test_broken_json_is_called_by_the_callers_word():
    with pytest.raises(BadRequest, match=r"^The body is not valid JSON"):
        parse_json("{", subject="The body")
