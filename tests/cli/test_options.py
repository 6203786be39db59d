"""An option is declared once, and each way in gets it from there."""

import inspect
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, ClassVar

import pytest
import typer
from pydantic import create_model
from typer.testing import CliRunner

from warmbatch import Client, Job
from warmbatch.cli.app import COMMANDS
from warmbatch.cli.command import Command
from warmbatch.cli.flags.generator import Without, flags_of, with_flags
from warmbatch.fleet.options import RecipeSubmitOptions, RetryOptions, SubmitOptions
from warmbatch.fleet.schedules.options import ScheduleOptions
from warmbatch.jobs.options import (
    ConstraintOptions,
    InputOptions,
    JobOptions,
    SamplingOptions,
    ThinkingOptions,
    check_options,
)
from warmbatch.jobs.records import StoredOptions
from warmbatch.recipes.steps.model.generate import Generate
from warmbatch_worker.options import Option, declared_options, positive


@dataclass(frozen=True)
class Inner:
    help_panel: ClassVar[str] = "Inner flags"

    words: Annotated[tuple[str, ...], Option("Some words.", one_per_line=True)] = ()
    padded: Annotated[bool | None, Option("Three states.")] = None


@dataclass(frozen=True)
class Outer:
    size: Annotated[int, Option("A size.", metavar="N", check=positive, flags=("--size", "-s"))] = 3
    quiet: Annotated[bool, Option("A switch.", variable=False)] = False
    inner: Inner = Inner()
    set_by_program: str = "kept"


def parse(annotation, *arguments, **variables):
    """Return the outcome of a command with one parameter of this type, and what the command was handed."""
    handed = []

    def command(*, group: annotation) -> None:
        handed.append(group)

    app = typer.Typer(rich_markup_mode=None)
    app.command(cls=Command, context_settings={"auto_envvar_prefix": "WARMBATCH"})(with_flags(command))
    outcome = CliRunner().invoke(app, list(map(str, arguments)), env=variables, catch_exceptions=False)
    return outcome, handed[0] if handed else None


def test_a_command_is_handed_its_nested_groups_as_instances():
    assert parse(Outer)[1] == Outer()
    _, given = parse(Outer, "-s", 5, "--quiet", "--words", "a b", "--words", "c", "--no-padded")
    assert given == Outer(size=5, quiet=True, inner=Inner(("a b", "c"), padded=False))


def test_variables_set_only_the_options_that_allow_it():
    _, given = parse(Outer, WARMBATCH_SIZE="4", WARMBATCH_QUIET="1", WARMBATCH_WORDS="a b\nc")
    assert given == Outer(size=4, quiet=False, inner=Inner(("a b", "c")))


@pytest.mark.parametrize(
    ("annotation", "arguments", "said"),
    [
        (Outer, ["--size", 0], "--size: give a whole number from 1 up"),
        (Outer, ["--set-by-program", "x"], "No such option"),
        (Outer, ["--no-quiet"], "No such option"),
        (Annotated[Outer, Without("padded")], ["--padded"], "No such option"),
    ],
)
def test_what_is_not_declared_or_fails_its_check_is_a_usage_error(annotation, arguments, said):
    outcome, given = parse(annotation, *arguments)
    assert (outcome.exit_code, given) == (2, None)
    assert said in outcome.output


def test_help_lists_a_group_under_its_own_heading():
    general, _, inner = parse(Outer, "--help")[0].output.partition("Inner flags:")
    assert "--size" in general and "--words" not in general
    assert "Some words. Repeat it for more." in inner


def test_flags_and_keywords_give_the_same_options(tmp_path):
    (tmp_path / "prompt.txt").write_text("Say {{ text }}\n")
    flags = "--prompt-file", tmp_path / "prompt.txt", "--json-schema", '{"type": "string"}', "--label", "a=b=c"
    _, from_flags = parse(SubmitOptions, *flags, "--adapter", "one", "--deadline", "2h", "--dtype", "auto")
    keywords = {
        "prompt": "Say {{ text }}",
        "json_schema": {"type": "string"},
        "labels": {"a": "b=c"},
        "adapters": ["one"],
        "deadline": timedelta(hours=2),
    }
    assert from_flags.model_dump() == check_options(SubmitOptions, keywords).model_dump()
    assert from_flags.model_fields_set == {*keywords, "dtype"}


def test_a_new_field_is_a_flag_without_more_ado():
    declared = Annotated[int, Option("A new option.", metavar="N")]
    assert parse(create_model("More", __base__=SubmitOptions, novelty=(declared, 0)), "--novelty", 7)[1].novelty == 7


@pytest.mark.parametrize("declaring", [SubmitOptions, RetryOptions, RecipeSubmitOptions, ScheduleOptions])
def test_every_field_is_declared_with_its_help(declaring):
    assert set(declared_options(declaring)) == set(declaring.model_fields)
    assert all(option.help.endswith(".") for option in declared_options(declaring).values())


@pytest.mark.parametrize(
    ("command", "declaring", "left_out"),
    [
        ("submit", SubmitOptions, set()),
        ("schedule add", SubmitOptions, {"idempotency_key"}),
        ("retry", RetryOptions, set()),
        ("run", JobOptions, {"adapters"}),  # Its worker's --adapter names them.
        ("plan", InputOptions, {"adapters"}),
    ],
)
def test_a_command_has_a_flag_for_each_option(command, declaring, left_out):
    assert set(declaring.model_fields) - {flag.field for flag in flags_of(COMMANDS[command])} == left_out


@pytest.mark.parametrize(("method", "declaring"), [(Client.submit, SubmitOptions), (Job.retry, RetryOptions)])
def test_the_client_shows_each_option_as_a_keyword(method, declaring):
    parameters = inspect.signature(method).parameters.values()
    keywords = {each.name: each.default for each in parameters if each.kind == each.KEYWORD_ONLY}
    assert keywords == declaring().model_dump()


def test_a_generate_step_has_every_option_of_an_answer():
    for declaring in (SamplingOptions, ConstraintOptions, ThinkingOptions):
        assert set(declaring.model_fields) <= set(Generate.model_fields)


def test_every_stored_option_is_a_declared_one():
    assert set(StoredOptions.__struct_fields__) <= set(SubmitOptions.model_fields)


@pytest.mark.parametrize("name", SamplingOptions.model_fields)
def test_every_sampling_option_reaches_the_request(name):
    from warmbatch.formats.table.requests import RequestBuilder

    def request(**options):
        spec = InputOptions(**{"prompt": "{{ text }}", "temperature": 1.0} | options).prompt_spec()
        return RequestBuilder(spec).request({"text": "a"}, 0)

    value = {"stop": ["."], "ignore_eos": True, "top_k": 2, "min_tokens": 2}.get(name, 0.5)
    assert request(**{name: value}) != request()
