"""A table as a job's format: a template makes each row's prompt, and the answers become further columns.

Arrow is slow to import, so the modules that need it are imported only when a job has a table.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

from warmbatch.errors import import_extra
from warmbatch.formats.images.sources import folder_of_table
from warmbatch.formats.openai.reader import Expectations
from warmbatch.formats.row import Row, RowTerms
from warmbatch.formats.table.columns import find_column, free_name
from warmbatch.formats.table.prompt_spec import MODEL_COLUMN, PromptSpec
from warmbatch.formats.table.requests import RequestBuilder
from warmbatch.jobs.formats.base import Input, InputFiles, InputSource, JobFormat
from warmbatch.jobs.options import InputOptions
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.records import JobRecord
from warmbatch.jobs.results.merged import RetryChain
from warmbatch.jobs.results.objects import Result
from warmbatch.jobs.results.outputs import JobOutput, OutputFile, OutputFolder
from warmbatch.notes import note
from warmbatch.storage import records
from warmbatch.storage.addresses import folder_at, is_local, names_folder
from warmbatch.storage.files.base import File
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import BadOption, option_name
from warmbatch_worker.result import Failure
from warmbatch_worker.startup_cache import digest_of

if TYPE_CHECKING:
    from warmbatch.formats.table.reader import Table
    from warmbatch.formats.table.rows import RowBuilder

log = logging.getLogger(__name__)


@dataclass(kw_only=True, eq=False)
class _TableInput(Input):
    table: "Table"
    row_builder: "RowBuilder"

    def _rows(self, seed: int) -> Iterator[Row]:
        return self.row_builder.rows(self.table, seed)

    def _rows_for_job(self, store: Store, job: JobRecord) -> Iterator[Row]:
        from warmbatch.jobs.formats.stored_table import store_table

        return self.row_builder.rows(store_table(store, job.id, self.table), job.seed)

    def check_fits_output(self, address: str) -> None:
        output = TABLE.output_at(address)
        if output.file_type == "xlsx":
            from warmbatch.formats.table import workbook

            assert self.prompt_spec
            if isinstance(output, OutputFile):
                workbook.check_row_count(self.table.rows * (self.prompt_spec.samples or 1))
            workbook.check_cells(self.table)


class TableFormat(JobFormat):
    name = "A table"
    row_terms = RowTerms(unit="row", preposition="in", id_name="id")
    file_types = ("parquet", "jsonl", "csv", "tsv", "xlsx")
    takes_several_files = True

    def is_chosen_by(self, options: InputOptions) -> bool:
        return options.is_table

    def is_format_of(self, job: JobRecord) -> bool:
        return job.prompt_spec is not None

    def input_files(self, source: InputSource) -> InputFiles:
        from warmbatch.formats.table.readers.folders import files_of_table

        if not isinstance(source, str):
            return super().input_files(source)
        if names_folder(source):
            return InputFiles(files_of_table(source, folder_at(source).files()))
        found: dict[str, File] = {}
        if not is_local(source):  # Such a folder may be named without its slash.
            with suppress(Refused):  # One may read an object without the right to list.
                found = folder_at(source).files()
        return InputFiles(files_of_table(source, found)) if found else super().input_files(source)

    def check_options(self, options: InputOptions) -> None:
        RequestBuilder(_prompt_spec(options))

    @contextmanager
    def open_input(
        self, source: InputSource, options: InputOptions, model: str | None, expected: Expectations | None
    ) -> Iterator[Input]:
        from warmbatch.formats.table.reader import ReadOptions, read_table
        from warmbatch.formats.table.rows import RowBuilder

        spec = _prompt_spec(options)
        if not model:
            raise Refused(f"A table names no model; pass {option_name('model')}.")
        read_options = ReadOptions(
            wanted=RequestBuilder(spec).wanted,
            encoding=options.encoding,
            backslash_escapes=options.backslash_escapes,
            sheet=options.sheet,
            offset=options.offset,
            limit=options.limit,
        )
        with read_table(str(source), self.input_files(source), read_options) as table:
            row_builder = RowBuilder(spec, table.columns, model, options.offset)
            _describe_answers(spec, options, table.columns.names)
            yield _TableInput(
                format=self,
                options=options,
                name=table.name,
                model=model,
                task=spec.task,
                endpoint=spec.endpoint,
                digest=_digest(table, spec, options),
                prompt_spec=spec,
                own_folder=folder_of_table(source)
                if isinstance(source, str) and (spec.images or spec.messages)
                else None,
                table=table,
                row_builder=row_builder,
            )

    def output_at(self, address: str) -> JobOutput:
        return OutputFolder(folder_at(address)) if names_folder(address) else super().output_at(address)

    def _check_output_name(self, output: JobOutput) -> None:
        if output.file_type is None or (output.file_type in ("parquet", "xlsx") and output.is_gzipped):
            raise Refused(
                f"End the output in .parquet, .jsonl, .csv, .tsv or .xlsx, or in / for a folder of parts; not {output}."
            )
        if output.file_type == "xlsx":
            import_extra("xlsxwriter", "excel", "Writing an Excel workbook")

    def export(
        self,
        store: Store,
        job: JobRecord,
        address: str,
        *,
        formula_guard: bool = True,
        placeholder: Failure | None = None,
    ) -> ResultSummary:
        chains = [RetryChain(store, job, placeholder)]
        return self._export(store, chains, address, formula_guard=formula_guard, names_models=False)[0]

    def export_checkpoints(
        self, store: Store, jobs: list[JobRecord], address: str, *, formula_guard: bool
    ) -> list[ResultSummary]:
        """Write the results of several jobs on one table, one below the other, with columns that name each model."""
        chains = [RetryChain(store, job) for job in jobs]
        return self._export(store, chains, address, formula_guard=formula_guard, names_models=True)

    def _export(
        self, store: Store, chains: list[RetryChain], address: str, *, formula_guard: bool, names_models: bool
    ) -> list[ResultSummary]:
        from warmbatch.jobs.formats.stored_table import output_table

        output = self.output_at(address)
        with output_table(store, chains, formula_guard=formula_guard, names_models=names_models) as table:
            with output.writing() as open_part:
                parts = groupby(table.batches, lambda batch: output.part_of(batch.first_row))
                for number, (_, batches) in enumerate(parts):
                    with open_part(number) as file:
                        table.writer.write(batches, file, self.file_type_of(output))
            return table.summaries

    def results(self, store: Store, job: JobRecord) -> Iterator[Result]:
        from warmbatch.jobs.formats.stored_table import output_table

        spec = job.prompt_spec
        assert spec
        chain = RetryChain(store, job)
        with output_table(store, [chain]) as table:
            names = table.writer.names
            own_names = table.writer.columns.names
            id_column = find_column(spec.id_column, own_names, option_name("id_column")) if spec.id_column else None
            model_column = find_column(MODEL_COLUMN, own_names, option_name("adapters")) if spec.adapters else None
            for cells in (cells for batch in table.batches for cells in table.writer.plain_rows(batch)):
                row = dict(zip(names, cells, strict=True))
                adapter = str(row[model_column]) if model_column else ""
                yield _as_object(
                    row,
                    custom_id=str(row[id_column]) if id_column and row[id_column] is not None else None,
                    answer={column.usual_name: row[column.name] for column in table.writer.answers.leading},
                    weights=chain.pin.weights(adapter) if chain.pin else None,
                )


TABLE = TableFormat()


def _prompt_spec(options: InputOptions) -> PromptSpec:
    spec = options.prompt_spec()
    assert spec
    return spec


def _digest(table: "Table", spec: PromptSpec, options: InputOptions) -> str:
    # The spec is encoded as it is, since the order of a schema's properties changes answers.
    parts = [table.digest, table.rows, records.encode(spec), options.encoding]
    if options.offset:
        parts.append(options.offset)
    return digest_of(parts)


def _describe_answers(spec: PromptSpec, options: InputOptions, column_names: list[str]) -> None:
    """Tell the user the defaults that shape the answers, and which answer columns need another name."""
    from warmbatch.formats.table.answers import AnswerColumns

    if spec.output_column and free_name(spec.output_column, column_names) != spec.output_column:
        message = f"The table has a column {spec.output_column!r} already; give {option_name('output_column')} another."
        raise BadOption(message, "output_column")
    if spec.task == "generate":
        limit = options.max_tokens or spec.body["max_tokens"]
        temperature = spec.body["temperature"]
        log.info(
            f"Answers have up to {limit:,} tokens ({option_name('max_tokens')}), "
            f"at temperature {temperature:g} ({option_name('temperature')})."
        )
    for column in AnswerColumns(spec, column_names).all:
        if column.name not in (column.usual_name, spec.output_column):
            note(f"There is already a column {column.usual_name!r}, so the answer's is {column.name!r}.")


def _as_object(row: dict[str, Any], custom_id: str | None, answer: dict[str, Any], weights: str | None) -> Result:
    if answer["error"]:
        return Result(custom_id, text=None, finish_reason=None, error=answer["error"], line=row)
    return Result(
        custom_id=custom_id,
        text=answer.get("output"),
        finish_reason=answer.get("finish_reason", "stop"),
        error=None,
        line=row,
        embedding=answer.get("embedding"),
        log_likelihood=answer.get("log_likelihood"),
        weights=weights,
        score=answer.get("score"),
        label=answer.get("label"),
        probabilities=answer.get("probabilities"),
    )
