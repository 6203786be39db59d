"""The flags that say what to do with an input, which `run`, `submit` and `plan` share."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from warmbatch.cli.flags import options
from warmbatch.cli.flags.groups import spreading
from warmbatch.cli.flags.options import count
from warmbatch.formats.table.prompt_spec import MAX_TOKENS, TEMPERATURE
from warmbatch.formats.text_files import read_text
from warmbatch.jobs.options import InputOptions, check_options
from warmbatch.storage.addresses import file_at
from warmbatch.validation.json_text import parse_json
from warmbatch_worker.errors import BadRequest, Refused


def _table(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=f"Tables: {help}")


@dataclass(frozen=True)
class InputFlags:
    prompt: Annotated[str | None, _table("JINJA", "each row's prompt, such as 'Translate: {{ text }}'.")] = None
    prompt_file: Annotated[str | None, _table("FILE", "--prompt, from a file.")] = None
    system: Annotated[str | None, _table("JINJA", "the system message.")] = None
    system_file: Annotated[str | None, _table("FILE", "--system, from a file.")] = None
    messages: Annotated[str | None, _table("COLUMN", "a column of chat messages, instead of --prompt.")] = None
    embed: Annotated[str | None, _table("COLUMN", "embed this column's text.")] = None
    score: Annotated[str | None, _table("COLUMN", "the log-likelihood of this text, after any prompt.")] = None
    raw: Annotated[bool, Option("--raw", help="Tables: continue the prompt, without the chat template.")] = False
    id_column: Annotated[str | None, _table("COLUMN", "each row's own id, which seeds it instead of its place.")] = None
    truncate: Annotated[str | None, _table("COLUMN", "shorten this cell where a row is too long.")] = None
    encoding: Annotated[str | None, Option(metavar="NAME", help="Of an input not in UTF-8, such as cp1252.")] = None
    backslash_escapes: Annotated[
        bool, Option("--backslash-escapes", help='Tables: \\" is a quote within a CSV cell, as Spark writes it.')
    ] = False
    formula_guard: options.FormulaGuard = True

    max_tokens: Annotated[
        int | None, count(f"Replaces every row's token limit; {MAX_TOKENS} for tables by default.")
    ] = None
    temperature: Annotated[float | None, _table("X", f"0 to 2; {TEMPERATURE:g}, which is greedy, by default.")] = None
    top_p: Annotated[float | None, _table("X", "nucleus sampling.")] = None
    top_k: Annotated[int | None, _table("N", "sample among the likeliest N.")] = None
    min_p: Annotated[float | None, _table("X", "drop tokens below this share of the likeliest.")] = None
    frequency_penalty: Annotated[float | None, _table("X", "-2 to 2.")] = None
    presence_penalty: Annotated[float | None, _table("X", "-2 to 2.")] = None
    repetition_penalty: Annotated[float | None, _table("X", "above 1 discourages repeats.")] = None
    stop: Annotated[list[str] | None, _table("TEXT", "end an answer there. Repeat it for more.")] = None
    min_tokens: Annotated[int | None, _table("N", "no answer ends sooner.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Tables: go on past the end token.")] = False

    json_schema: Annotated[str | None, _table("FILE", "answers follow it, and its properties become columns.")] = None
    regex: Annotated[str | None, _table("PATTERN", "answers match it.")] = None
    choice: Annotated[list[str] | None, _table("TEXT", "an allowed answer. Repeat it for the others.")] = None
    grammar: Annotated[str | None, _table("FILE", "answers follow this GBNF or Lark grammar.")] = None
    thinking: Annotated[bool | None, Option(help="Tables: whether a reasoning model thinks first.")] = None
    thinking_budget: Annotated[int | None, _table("N", "end the thinking after that many tokens.")] = None

    dimensions: Annotated[int | None, count("With --embed: keep the first N of each vector.")] = None
    prompt_name: Annotated[str | None, Option(metavar="NAME", help="With --embed: one of the model's prompts.")] = None
    prompt_prefix: Annotated[str | None, Option(metavar="TEXT", help="With --embed: put before each text.")] = None
    reuse: Annotated[str | None, Option(metavar="JOB", help="Embeddings: take that job's for unchanged texts.")] = None

    # WARMBATCH_LIMIT belongs to `jobs`, and must not cut a job short.
    limit: Annotated[int | None, count("Take only the first N rows.", allow_from_autoenv=False)] = None
    offset: Annotated[int | None, Option(min=0, metavar="N", help="Leave out the first N rows.")] = None
    token_budget: Annotated[int | None, count("Stop once finished rows have used that many tokens.")] = None

    def values(self) -> dict[str, Any]:
        """With the files read: as the client takes them."""
        given = {name: None if value == [] else value for name, value in asdict(self).items()}
        if self.prompt and re.fullmatch(r"[^\s{]{1,200}\.\w+", self.prompt) and Path(self.prompt).is_file():
            raise Refused(f"--prompt is the template itself; to read {self.prompt}, use --prompt-file.")
        for name in ("prompt", "system"):
            if (address := given.pop(f"{name}_file")) is not None:
                if given[name] is not None:
                    raise Refused(f"--{name} and --{name}-file cannot be combined; leave one out.")
                given[name] = _read(address).removesuffix("\n")  # Editors end a file with one.
        if self.grammar is not None:
            given["grammar"] = _read(self.grammar)
        if self.json_schema is not None:
            try:
                is_inline = self.json_schema.lstrip().startswith("{")
                given["json_schema"] = parse_json(
                    self.json_schema if is_inline else _read(self.json_schema), subject="It"
                )
            except BadRequest as error:
                raise Refused(f"Cannot read --json-schema. {error}") from None
        return given

    def options(self, adapters: list[str] | None = None) -> InputOptions:
        return check_options(InputOptions, self.values() | {"adapters": adapters})


def _read(address: str) -> str:
    return read_text(file_at(address))


with_input_flags = spreading("asked", InputFlags)
