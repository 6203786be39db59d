"""Reads an OpenAI Batch file into rows. A line that is wrong becomes a row that has failed."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

import xxhash

from warmbatch.errors import BadInput
from warmbatch.formats.adapters import Adapters
from warmbatch.formats.bodies.base import HARMLESS, Body
from warmbatch.formats.bodies.validation import check_body, field_names, missing
from warmbatch.formats.openai.endpoints.registry import ENDPOINTS, canonical_url
from warmbatch.formats.row import Row
from warmbatch.formats.text_files import MAX_LINE_CHARACTERS, Line, LineFile
from warmbatch.notes import note
from warmbatch.validation.json_text import parse_json
from warmbatch.validation.problems import show
from warmbatch_worker.config.settings import Task
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.options import option_name
from warmbatch_worker.result import Failure

log = logging.getLogger(__name__)

_SNIFF_LINES = 100
_SNIFF_CHARACTERS = 4 * 2**20
_HINTS = (
    "Some rows have hints. A reasoning effort and a message's `name` count only if the model's chat template takes "
    "them, and `verbosity`, `reasoning.summary` and an image's `detail` have no effect."
)


class Expectations(NamedTuple):
    """The model and the url that every row must name, where they are not None. It is stored as a list."""

    model: str | None = None
    url: str | None = None
    aliases: tuple[str, ...] = ()  # The model has these names too.


def choose_model(file: LineFile, chosen: str | None) -> str:
    """Return the model that the user chose, or else the first one that a row names."""
    check_is_batch(file)
    in_rows = named_model(file, within_lines=_SNIFF_LINES if chosen else None)
    if not (name := chosen or in_rows):
        raise Refused(f"No row of {file.name} names a model; pass {option_name('model')}.")
    if in_rows not in (None, name):
        log.info(f"Rows name the model {in_rows}; {option_name('model')} answers them with {name}.")
    return name


def check_is_batch(file: LineFile) -> None:
    """Refuse a file that holds no request at all, valid or not."""
    first: Row | None = None
    for row, _ in _read(file.lines(), seed=0):
        if row.custom_id is not None:
            return
        first = first or row
    if first is None:
        raise BadInput(f"The input {file.name} is empty; give a file with one request on each line.", "empty_file")
    if file.name.lower().endswith((".yaml", ".yml")):
        remedy = "use `warmbatch recipe run`, with --preview to try it on a few rows"
        raise BadInput(f"{file.name} looks like a recipe, and not like a job's input; {remedy}.", "invalid_json_line")
    assert first.failure
    raise BadInput(
        f"{file.name} is not an OpenAI Batch file, where each line is a JSON object with custom_id, method, url and "
        f"body (line {first.line}: {first.failure.message.rstrip('.')}). If it is a table, add "
        f"{option_name('prompt')} or {option_name('embed')}.",
        "invalid_json_line",
        first.line,
    )


def named_model(file: LineFile, within_lines: int | None = None) -> str | None:
    return _first_model(lambda: islice(file.lines(), within_lines))


def _first_model(lines: Callable[[], Iterable[Line]]) -> str | None:
    """Return the model of the first valid row that names one, or else of a broken row, which gets its error line."""
    valid = (body.model for _, body in _read(lines(), seed=0) if body)
    broken = (_salvage(line, "body", "model") for line in lines())
    return next(filter(None, chain(valid, broken)), None)


def sniff(file: LineFile) -> Expectations:
    """Return the first model and url that the start of the file names. The rest of the file may be missing."""
    head = ""
    with suppress(Refused), file.text() as text:
        head = text.read(_SNIFF_CHARACTERS)
    texts = filter(None, (text.strip("\ufeff \t") for text in head.split("\n")))
    lines = [Line(0, text) for text in islice(texts, _SNIFF_LINES)]
    urls = (canonical_url(_salvage(line, "url")) for line in lines)
    return Expectations(model=_first_model(lambda: lines), url=next((url for url in urls if url in ENDPOINTS), None))


def task_of(file: LineFile) -> Task:
    """Return the task that all of the first rows ask for, or "auto" if they differ."""
    rows = (row for row, _ in _read(islice(file.lines(), _SNIFF_LINES), seed=0))
    tasks: set[Task] = {row.request.task for row in rows if row.request}
    return tasks.pop() if len(tasks) == 1 else "auto"


def read_rows(file: LineFile, seed: int, expected: Expectations | None, offset: int = 0) -> Iterator[Row]:
    """Yield the rows. One that names another model refuses the whole file, and one with another url fails."""
    only_model, only_url, aliases = expected or Expectations()
    for row, model in _noting_hints(_read(islice(file.lines(), offset, None), seed, only_url)):
        if only_model and model and model not in (only_model, *aliases):
            raise BadInput(
                f"Line {row.line} names the model {model!r} and earlier lines name {only_model!r}; split the file, or "
                f"pass {option_name('model')} (in the API, `model`) to answer every row with one model.",
                "model_mismatch",
                row.line,
            )
        yield row


def read_adapted_rows(file: LineFile, seed: int, url: str | None, offset: int, adapters: Adapters) -> Iterator[Row]:
    """Yield the rows, each with the adapter that it names. One that names no adapter and not the base model fails."""
    return (row for row, _ in _noting_hints(_read(islice(file.lines(), offset, None), seed, url, adapters)))


def _noting_hints(parsed: Iterable[tuple[Row, Body | None]]) -> Iterator[tuple[Row, str | None]]:
    """Yield each row with the model that it names."""
    is_noted = False
    for row, body in parsed:
        if body and not is_noted and body.has_hints():
            note(_HINTS)
            is_noted = True
        yield row, body.model if body else None


def _read(
    lines: Iterable[Line], seed: int, only_url: str | None = None, adapters: Adapters | None = None
) -> Iterator[tuple[Row, Body | None]]:
    """Yield each line's row, with its body if that is valid."""
    for index, line in enumerate(lines):
        try:
            custom_id, body = _parse(line, only_url)
            request = body.request(default_seed=xxhash.xxh3_64_intdigest(custom_id.encode(), seed=seed % 2**64))
            request = adapters.chosen_by(body.model, request) if adapters else request
        except BadRequest as error:
            yield Row(index, line.number, _salvage(line, "custom_id"), failure=Failure.of(error)), None
        else:
            yield Row(index, line.number, custom_id, request=request, echoed_fields=body.echoed_fields()), body


def _parse(line: Line, only_url: str | None) -> tuple[str, Body]:
    if line.text is None:
        raise BadRequest(
            f"The line is longer than {MAX_LINE_CHARACTERS:,} characters; shorten it.", code="line_too_long"
        )
    match parse_json(line.text):
        case dict() as fields:
            custom_id = fields.get("custom_id")
            url = canonical_url(fields.get("url"))
            body = fields.get("body")
        case _:
            raise BadRequest("The line must be one JSON object, not a list or a value.", code="invalid_json_line")
    if absent := next((name for name in ("custom_id", "url", "body") if fields.get(name) is None), None):
        raise missing(absent)
    if not isinstance(custom_id, str) or not custom_id:
        raise BadRequest("`custom_id` must be a string that is not empty.", "custom_id")
    if fields.get("method", "POST") != "POST":
        raise BadRequest('`method` must be "POST".', "method")
    if not isinstance(url, str) or url not in ENDPOINTS:
        raise BadRequest(f"`url` must be one of {', '.join(ENDPOINTS)}, not {show(url)}.", "url", "unsupported_value")
    if only_url not in (None, url):
        raise BadRequest(
            f"`url` is {url}, and the batch's endpoint is {only_url}; make them agree.", "url", "url_mismatch"
        )
    if not isinstance(body, dict):
        raise BadRequest("`body` must be a JSON object.", "body")
    body_class = ENDPOINTS[url].body
    if len(fields) > 3 and (misplaced := fields.keys() & (field_names(body_class) - HARMLESS)):
        raise BadRequest(f"`{min(misplaced)}` belongs inside `body`; move it there.", min(misplaced))
    return custom_id, check_body(body_class, body)


def _salvage(line: Line, *path: str) -> str | None:
    """Return the string at this path in a broken line, if the more lenient parser finds one."""
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        value = json.loads(line.text or "", strict=False)
        for key in path:
            value = value[key]
        return str.encode(value).decode() or None
    return None
