"""An OpenAI Batch file as a job's format: a request on each line, and a result line for each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import msgspec

from warmbatch.errors import NoRowsLeft
from warmbatch.formats.adapters import Adapters
from warmbatch.formats.openai import reader, writer
from warmbatch.formats.openai.endpoints.base import Origin
from warmbatch.formats.openai.endpoints.registry import endpoint_of_row
from warmbatch.formats.openai.reader import Expectations
from warmbatch.formats.row import Row, RowTerms
from warmbatch.formats.text_files import LineFile, open_lines
from warmbatch.jobs.formats.base import Input, InputFiles, InputSource, JobFormat
from warmbatch.jobs.formats.given_rows import RowsFile
from warmbatch.jobs.options import InputOptions
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.records import JobRecord
from warmbatch.jobs.results.merged import RetryChain
from warmbatch.jobs.results.objects import Result
from warmbatch.jobs.results.outputs import JobOutput
from warmbatch.storage.addresses import is_remote, names_folder
from warmbatch.storage.sorter import disk_sorter
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name
from warmbatch_worker.result import Failure, RequestResult
from warmbatch_worker.startup_cache import digest_of

# An output with any other ending gets JSON lines.
_MISLEADING_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".zip", ".zst", ".bz2", ".xz")

_Encode = Callable[[Row, RequestResult, Origin], bytes]


@dataclass(kw_only=True, eq=False)
class _BatchInput(Input):
    file: LineFile
    expected: Expectations

    def _rows(self, seed: int) -> Iterator[Row]:
        options = self.options
        if options.adapters:
            adapters = Adapters(names=options.adapters, base=[self.model, *self.expected.aliases])
            rows = reader.read_adapted_rows(self.file, seed, self.expected.url, options.offset, adapters)
        else:
            rows = reader.read_rows(self.file, seed, self.expected, options.offset)
        return islice(rows, options.limit)


def _table_options() -> str:
    return f"{option_name('prompt')} or {option_name('embed')}"


class BatchFormat(JobFormat):
    name = "A Batch file"
    row_terms = RowTerms(unit="line", preposition="on", id_name="custom_id")
    file_types = ("jsonl",)
    lines_are_requests = True

    def is_chosen_by(self, options: InputOptions) -> bool:
        return True

    def is_format_of(self, job: JobRecord) -> bool:
        return True

    def input_files(self, source: InputSource) -> InputFiles:
        if isinstance(source, str) and not is_remote(source) and names_folder(source):
            raise Refused(f"The input {source} is a folder, which only a table can be; add {_table_options()}.")
        if isinstance(source, RowsFile) and source.is_table:
            raise Refused(f"The input is a table, and not a list of Batch requests; add {_table_options()}.")
        return super().input_files(source)

    @contextmanager
    def open_input(
        self, source: InputSource, options: InputOptions, model: str | None, expected: Expectations | None
    ) -> Iterator[Input]:
        self.check_options(options)
        _, place = self.input_files(source)[0]
        with open_lines(place, options.encoding) as file:
            if expected is None and not options.adapters:
                chosen_model = reader.choose_model(file, model)
            else:
                reader.check_is_batch(file)
                chosen_model = model or ""
            if options.offset and next(islice(file.lines(), options.offset, None), None) is None:
                raise NoRowsLeft(file.name, options.offset)
            task = reader.task_of(file)
            yield _BatchInput(
                format=self,
                options=options,
                name=file.name,
                model=chosen_model,
                task=task,
                endpoint=reader.sniff(file).url or "",
                digest=_digest(file, options),
                file=file,
                # A model that the user has chosen answers every row, whatever the row names.
                expected=expected or Expectations(model=None if model else chosen_model),
            )

    def _check_output_name(self, output: JobOutput) -> None:
        if output.suffix in _MISLEADING_SUFFIXES and not output.is_gzipped:
            raise Refused(
                f"A Batch file's results are JSON lines, not {output.suffix}; end the output in .jsonl or .jsonl.gz. "
                f"If the input is a table, add {_table_options()}."
            )

    def export(
        self,
        store: Store,
        job: JobRecord,
        address: str,
        *,
        formula_guard: bool = True,
        placeholder: Failure | None = None,
    ) -> ResultSummary:
        with _in_input_order(RetryChain(store, job, placeholder), writer.result_line) as (lines, summary):
            self.output_at(address).write(lines)
        return summary

    def results(self, store: Store, job: JobRecord) -> Iterator[Result]:
        with _in_input_order(RetryChain(store, job), _encoded_object) as (objects, _):
            yield from map(msgspec.json.Decoder(Result).decode, objects)

    def result_lines(self, store: Store, job: JobRecord) -> Iterator[bytes]:
        """Yield the lines that `export` would write."""
        with _in_input_order(RetryChain(store, job), writer.result_line) as (lines, _):
            yield from lines


BATCH = BatchFormat()


def _digest(file: LineFile, options: InputOptions) -> str:
    """Return the input's digest. An option that is not given adds nothing, so that older jobs keep theirs."""
    parts: list[int | str | None] = [options.limit]
    if options.offset:
        parts.append(options.offset)
    if options.encoding:
        parts.append(options.encoding)
    parts += sorted(options.adapters)
    return digest_of([file.digest(), *parts]) if any(parts) else file.digest()


@contextmanager
def _in_input_order(chain: RetryChain, encode: _Encode) -> Iterator[tuple[Iterator[bytes], ResultSummary]]:
    """Encode every result and sort them on disk. Yield them, with their summary."""
    summary = ResultSummary()
    with disk_sorter() as by_index:
        for row, result, job in chain.rows():
            origin = Origin(
                job_id=job.id,
                model=row.adapter or job.model,
                created=int(job.created_at),
                weights=chain.pin.weights(row.adapter) if chain.pin else "",
            )
            by_index.add(b"", row.index, encode(row, result, origin))
            summary.count(row, result)
        yield (encoded for _, _, encoded in by_index), summary


def _encoded_object(row: Row, result: RequestResult, origin: Origin) -> bytes:
    line = writer.result_record(row, result, origin)
    if isinstance(result, Failure):
        error = writer.error_message(row, result)
        return msgspec.json.encode(Result(row.custom_id, text=None, finish_reason=None, error=error, line=line))
    first = endpoint_of_row(row).first_answer(result)
    return msgspec.json.encode(
        Result(
            custom_id=row.custom_id,
            text=first.text,
            finish_reason=first.finish_reason,
            error=None,
            line=line,
            embedding=first.embedding,
            score=first.score,
            weights=origin.weights or None,
        )
    )
