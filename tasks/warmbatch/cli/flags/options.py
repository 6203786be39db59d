"""The flags, each defined once for all commands."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from warmbatch.cli.flags.config_file import apply_config
from warmbatch.jobs.records import RetryKind


def _positive(text: str) -> int:
    if not str(text).isdecimal() or not 0 < int(text) < 2**63:
        raise typer.BadParameter(f"{text!r} is not a whole number from 1 up")
    return int(text)


def fraction(value: float | None) -> float | None:
    if value is not None and (math.isnan(value) or not 0 <= value <= 1):
        raise typer.BadParameter("give a fraction from 0 to 1, such as 0.01")
    return value


def count(help: str, *flags: str, **others: Any) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = Option(*flags, parser=_positive, metavar="N", help=help, **others)
    return option


def repeated(metavar: str, help: str) -> typer.models.OptionInfo:
    """In a variable, the values are on a line each, since a path may hold spaces."""
    option: typer.models.OptionInfo = Option(callback=_whole_lines, metavar=metavar, help=help)
    return option


def _configured(context: typer.Context, path: Path | None) -> Path | None:
    """The path stays the option's value, so that no output is written over it."""
    apply_config(context, path)
    return path


def _whole_lines(context: typer.Context, option: typer.CallbackParam, words: list[str] | None) -> list[str] | None:
    source = context.get_parameter_source(option.name or "")
    if source and source.name == "ENVIRONMENT":
        return [line for line in (option.resolve_envvar_value(context) or "").splitlines() if line]
    return words


Input = Annotated[
    str | None,
    typer.Argument(metavar="INPUT", help="An OpenAI Batch file; or a table, as a file or a folder."),
]
InputFile = Annotated[str | None, Option("-i", "--input-file", metavar="FILE", help="The same as INPUT.")]
Output = Annotated[str, Option("-o", "--output", "--output-file", metavar="FILE", help="Results, in input order.")]
Stats = Annotated[str | None, Option(metavar="FILE", help="Also write the statistics there, as JSON.")]
StoreLocation = Annotated[
    str | None,
    Option(metavar="PLACE", help="Where jobs are kept; .warmbatch/ beside the output by default."),
]
Config = Annotated[
    Path | None,
    Option(callback=_configured, is_eager=True, metavar="FILE", help="A YAML or TOML file of these flags."),
]

Model = Annotated[
    str | None, Option(metavar="NAME", help="A hub id, folder or s3://…; replaces the model that rows name.")
]
Checkpoints = Annotated[
    list[str] | None, repeated("NAME", "Tables: answer with these weights too, in the same worker. Repeat it for more.")
]
Revision = Annotated[str | None, Option(metavar="REF", help="The model's branch, tag or commit on the hub.")]
Token = Annotated[str | None, Option("--token", "--hf-token", help="For gated and private models; HF_TOKEN works too.")]
TrustRemoteCode = Annotated[bool, Option(help="Let the model's repository run its own Python code.")]

Seed = Annotated[int, Option(metavar="N", help="Seeds the rows that have no seed.")]
MaxTokens = Annotated[int | None, count("Replaces every row's token limit, as far as the context allows.")]
Retry = Annotated[RetryKind | None, Option(help="Redo only the rows that failed, or those cut off at their limit.")]
MaxFailed = Annotated[
    float | None,
    Option(callback=fraction, metavar="FRACTION", help="Exit with 0 up to this share of failed rows; stop past it."),
]
FormulaGuard = Annotated[bool, Option(help="In CSV output, put ' before a cell that a spreadsheet would run.")]
ShardRows = Annotated[int | None, count("The most rows in a shard; 1000 by default.")]
