"""Writes the reference pages that come from the declarations of options. Run it after changing an option."""

import inspect
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from warmbatch.cli.app import COMMANDS
from warmbatch.cli.flags.generator import Flag, flags_of
from warmbatch.fleet.options import RetryOptions, SubmitOptions
from warmbatch.fleet.schedules.options import DECIDED_BY_SCHEDULE, ScheduleOptions
from warmbatch.jobs.options import Options
from warmbatch_worker.options import as_flag, declared_options

REFERENCE = Path(__file__).parent / "reference"

_NOTICE = "<!-- Do not edit: `python docs/generate_reference.py` writes this page from the source. -->"
_FLAGS_INTRODUCTION = """\
A flag can also be set by a variable, such as `WARMBATCH_MAX_TOKENS` for `--max-tokens`, or by a key in the YAML or TOML
file that `--config FILE` names. Every command takes `--config`. The command line wins over a variable, and a variable
wins over the file. The tables note the flags whose variable has another name, or that have none.

[Options](options.md) has the same options as Python keywords and as keys."""
_OPTIONS_INTRODUCTION = """\
These are the names that options have in Python, JSON and YAML. An unknown name is refused. In Python, `None` stands for
the default. A duration is seconds, a text such as `90s`, `15m`, `2h` or `7d`, or in Python a `timedelta`. Where a flag
names a file, the keyword takes its content. [Commands and flags](flags.md) has the command line."""


def pages() -> dict[Path, str]:
    """Return the text of each generated page."""
    return {REFERENCE / "flags.md": _page(_flags_page()), REFERENCE / "options.md": _page(_options_page())}


def _page(blocks: Iterable[str]) -> str:
    return "\n\n".join(blocks) + "\n"


def _flags_page() -> Iterator[str]:
    yield from ("# Commands and flags", _NOTICE, _FLAGS_INTRODUCTION)
    flags_by_command = {name: flags_of(command) for name, command in COMMANDS.items()}
    groups: dict[str, dict[str, Flag]] = {}
    for flags in flags_by_command.values():
        for flag in flags:
            if flag.panel:
                groups.setdefault(flag.panel, {}).setdefault(flag.name, flag)
    for name, flags in flags_by_command.items():
        yield f"## `warmbatch {name}`"
        yield inspect.getdoc(COMMANDS[name]) or ""
        yield _flag_table(flag for flag in flags if not flag.panel)
        if links := list(_links_to_groups(flags, groups)):
            yield "It also takes these groups of flags:"
            yield "\n".join(links)
    yield "## Groups of flags"
    for panel, members in groups.items():
        yield f"### {panel}"
        yield _flag_table(members.values())


def _links_to_groups(flags: list[Flag], groups: dict[str, dict[str, Flag]]) -> Iterator[str]:
    for panel in dict.fromkeys(flag.panel for flag in flags if flag.panel):
        own = {flag.name for flag in flags if flag.panel == panel}
        link = f"- [{panel}](#{panel.lower().replace(',', '').replace(' ', '-')})"
        missing = [f"`{word}`" for name, flag in groups[panel].items() if name not in own for word in _words(flag)]
        yield f"{link}, without {', '.join(missing)}" if missing else link


def _flag_table(flags: Iterable[Flag]) -> str:
    rows = [[_usage(flag), _flag_default(flag), _meaning(flag), _yes(flag.option.changes_answers)] for flag in flags]
    return _table(["Flag", "Default", "Meaning", "Changes answers"], rows)


def _words(flag: Flag) -> list[str]:
    """Return each way to write a flag, the one that turns it off included."""
    return [word for spelling in flag.spellings for word in spelling.split("/")]


def _usage(flag: Flag) -> str:
    if flag.option.is_argument:
        return f"`{flag.option.metavar}`"
    names = _words(flag)
    if get_origin(flag.type) is Literal:
        names[-1] += f" {'|'.join(get_args(flag.type))}"
    elif flag.type is not bool:
        names[-1] += f" {flag.option.metavar or 'VALUE'}"
    return ", ".join(f"`{name}`" for name in names)


def _flag_default(flag: Flag) -> str:
    if flag.is_required:
        return "required"
    if flag.default is None or flag.default is False:
        return ""
    return "on" if flag.default is True else f"`{flag.default}`"


def _meaning(flag: Flag) -> str:
    variable = flag.option.variable
    if flag.option.is_argument:
        return flag.help
    if variable is False:
        return f"{flag.help} No variable sets it."
    if isinstance(variable, str):
        return f"{flag.help} `{variable}` sets it too."
    if as_flag(flag.name) not in _words(flag):
        return f"{flag.help} Its variable is `WARMBATCH_{flag.name.upper()}`."
    return flag.help


def _options_page() -> Iterator[str]:
    yield from ("# Options", _NOTICE, _OPTIONS_INTRODUCTION)
    yield "## A job"
    yield (
        "These are the keywords of `Client.submit` and of the Celery task, and the keys of `options` in "
        "`POST /v1/jobs` and in a declared schedule."
    )
    yield _option_table(SubmitOptions)
    yield "## A retry"
    yield "These are the keywords of `Job.retry`, and the keys of the body of `POST /v1/batches/{batch_id}/retry`."
    yield _option_table(RetryOptions)
    yield "## A declared schedule"
    decided = ", ".join(f"`{name}`" for name in DECIDED_BY_SCHEDULE)
    yield (
        "Beside these keys, a schedule has either `recipe`, or `input` with a job's `options`. Those may not have "
        f"{decided}, which the schedule decides."
    )
    yield _option_table(ScheduleOptions)


def _option_table(declaring: type[Options]) -> str:
    types = get_type_hints(declaring)
    rows = []
    for name, field in declaring.model_fields.items():
        option = declared_options(declaring)[name]
        default = field.get_default(call_default_factory=True)
        if field.is_required():
            shown_default = "required"
        else:
            shown_default = "" if default in (None, [], {}) else f"`{json.dumps(default)}`"
        type_name = "duration" if option.as_text else _type_name(types[name])
        rows.append([f"`{name}`", type_name, shown_default, option.help, _yes(option.changes_answers)])
    return _table(["Name", "Type", "Default", "Meaning", "Changes answers"], rows)


def _type_name(annotation: Any) -> str:
    if get_origin(annotation) in (Union, UnionType):
        return " or ".join(_type_name(member) for member in get_args(annotation) if member is not NoneType)
    if get_origin(annotation) is Literal:
        return ", ".join(f"`{value}`" for value in get_args(annotation))
    if get_origin(annotation) is list:
        return f"list of {_type_name(get_args(annotation)[0])}"
    if get_origin(annotation) is tuple:
        return f"list of {len(get_args(annotation))} {_type_name(get_args(annotation)[0])}"
    return str((get_origin(annotation) or annotation).__name__)


def _yes(is_so: bool) -> str:
    return "yes" if is_so else ""


def _table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table, without the columns that are empty in every row."""
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line[column].replace("|", r"\|") for column in used) + " |" for line in lines)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
