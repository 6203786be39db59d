"""A job's input, whether a Batch file or a table, from its address to its stored shards."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from warmbatch.errors import NoRowsLeft
from warmbatch.formats.adapters import Adapters
from warmbatch.formats.openai.reader import (
    Expectations,
    check_is_batch,
    choose_model,
    read_adapted_rows,
    read_rows,
    sniff,
    task_of,
)
from warmbatch.formats.row import Row
from warmbatch.formats.table.prompt_spec import PromptSpec
from warmbatch.formats.table.requests import RequestBuilder
from warmbatch.formats.text_files import LineFile, open_lines
from warmbatch.jobs.create.reuse import reuse_results
from warmbatch.jobs.options import InputOptions
from warmbatch.jobs.records import JobRecord, Manifest
from warmbatch.jobs.shards import shard_rows_by_text
from warmbatch.notes import note
from warmbatch.storage import records
from warmbatch.storage.addresses import file_at, folder_at, is_remote, names_folder
from warmbatch.storage.files.base import File
from warmbatch.storage.store.base import Store
from warmbatch_worker.config.settings import Task
from warmbatch_worker.errors import Refused
from warmbatch_worker.startup_cache import digest_of

if TYPE_CHECKING:  # Arrow is slow to import, so only a table loads it.
    from warmbatch.formats.table.reader import Table

log = logging.getLogger(__name__)


class Files(list[tuple[str, File]]):
    """An input's files, by their paths within its folder."""

    def __str__(self) -> str:
        return self[0][0] + f" and {len(self) - 1:,} more" * (len(self) > 1)


class Input:
    name: str
    model: str
    task: Task
    endpoint: str
    digest: str  # Of all that decides its rows.
    question: PromptSpec | None = None

    def __init__(self, options: InputOptions) -> None:
        self._options = options

    def rows(self, seed: int) -> Iterator[Row]:
        raise NotImplementedError

    def cut(self, store: Store, job: JobRecord, guard: Callable[[Iterator[Row]], Iterator[Row]] = iter) -> Manifest:
        earlier, rows = self._options.reuse, guard(self._stored_rows(store, job))
        return shard_rows_by_text(store, job, rows, partial(reuse_results, store, job, earlier) if earlier else None)

    def _stored_rows(self, store: Store, job: JobRecord) -> Iterator[Row]:
        return self.rows(job.seed)


class _Batch(Input):
    def __init__(self, file: LineFile, options: InputOptions, model: str | None, rules: Expectations | None) -> None:
        super().__init__(options)
        if rules is None and not options.adapters:
            self.model = choose_model(file, model)
        else:
            check_is_batch(file)
            self.model = model or ""
        self.name, self.task, self.endpoint = file.name, task_of(file), sniff(file).url or ""
        window = [options.limit, *filter(None, [options.offset, options.encoding]), *sorted(options.adapters)]
        self.digest = digest_of([file.digest(), *window]) if any(window) else file.digest()
        if options.offset and next(islice(file.lines(), options.offset, None), None) is None:
            raise NoRowsLeft(file.name, options.offset)
        self._file, self._rules = file, rules or Expectations(None if model else self.model)
        if options.reuse and self.task == "generate":
            raise Refused("--reuse is for embeddings, and these rows ask for text; leave it out.")

    def rows(self, seed: int) -> Iterator[Row]:
        options, rules = self._options, self._rules
        if not options.adapters:
            return islice(read_rows(self._file, seed, rules, options.offset), options.limit)
        adapters = Adapters(options.adapters, [self.model, *rules.aliases])
        return islice(read_adapted_rows(self._file, seed, rules.url, options.offset, adapters), options.limit)


class _Table(Input):
    question: PromptSpec

    def __init__(self, table: "Table", question: PromptSpec, options: InputOptions, model: str) -> None:
        from warmbatch.formats.table.answers import AnswerColumns
        from warmbatch.formats.table.rows import RowMaker

        super().__init__(options)
        self.name, self.model = table.name, model
        self.task = "embed" if question.embed else "score" if question.score else "generate"
        asked = records.encode(question)  # As it is, since the order of a schema's properties changes answers.
        parts = [table.digest, table.rows, asked, options.encoding, *[options.offset] * bool(options.offset)]
        self.digest, self.question, self.endpoint = digest_of(parts), question, question.endpoint
        self._table, self._row_maker = table, RowMaker(question, table.columns, model, options.offset)
        if self.task == "generate":
            limit, temperature = options.max_tokens or question.body["max_tokens"], question.body["temperature"]
            log.info(
                f"Answers have up to {limit:,} tokens (--max-tokens), at temperature {temperature:g} (--temperature)."
            )
        for role, name, _ in AnswerColumns(question, table.columns.names, None, False).all:
            if name != role:
                note(f"There is already a column {role!r}, so the answer's is {name!r}.")

    def rows(self, seed: int) -> Iterator[Row]:
        return self._row_maker.rows(self._table, seed)

    def _stored_rows(self, store: Store, job: JobRecord) -> Iterator[Row]:
        from warmbatch.jobs.results.stored_table import storing

        return self._row_maker.rows(storing(store, job.id, self._table), job.seed)


@contextmanager
def open_input(
    source: str | File | Files, options: InputOptions, model: str | None, rules: Expectations | None = None
) -> Iterator[Input]:
    """With `rules`, the model has been chosen already."""
    if options.adapters and (not model or model in options.adapters):
        raise Refused("Rows choose among the adapters of one model; name that base with --model.")
    if (question := options.question()) is None:
        with open_lines(batch_file(source), options.encoding) as file:
            yield _Batch(file, options, model, rules)
        return
    from warmbatch.formats.table.reader import ReadOptions, read_table

    if not model:
        raise Refused("A table names no model; pass --model.")
    reading = ReadOptions(
        wanted=RequestBuilder(question).wanted,
        encoding=options.encoding,
        backslash_escapes=options.backslash_escapes,
        offset=options.offset,
        limit=options.limit,
    )
    with read_table(str(source), table_files(source), reading) as table:
        yield _Table(table, question, options, model)


def batch_file(source: str | File | Files) -> File:
    if isinstance(source, Files):
        return source[0][1]
    if isinstance(source, str) and not is_remote(source) and names_folder(source):
        raise Refused(f"The input {source} is a folder, which only a table can be; add --prompt or --embed.")
    return file_at(source) if isinstance(source, str) else source


def table_files(source: str | File | Files) -> list[tuple[str, File]]:
    """Return the table's files, each with its path within the folder if the table is one."""
    from warmbatch.formats.table.readers.folders import files_of_table

    if not isinstance(source, str):
        return source if isinstance(source, Files) else [("", source)]
    found: dict[str, File] = {}
    if names_folder(source):
        found = folder_at(source).files()
    elif is_remote(source):
        with suppress(Refused):  # One may read an object without the right to list.
            found = folder_at(source).files()
    if not found and not names_folder(source):
        return [("", file_at(source))]
    return files_of_table(source, found)
