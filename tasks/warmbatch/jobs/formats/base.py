"""The interface of a job's format: all that differs between a Batch file and a table, outside the worker."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from warmbatch.errors import BadInput
from warmbatch.formats.images.sources import AllowedImages
from warmbatch.formats.openai.reader import Expectations
from warmbatch.formats.row import Row, RowTerms
from warmbatch.formats.table.prompt_spec import PromptSpec
from warmbatch.jobs.images import ImageReader
from warmbatch.jobs.options import InputOptions
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.records import JobRecord
from warmbatch.jobs.results.objects import Result
from warmbatch.jobs.results.outputs import JobOutput, OutputFile
from warmbatch.notes import collecting_notes
from warmbatch.storage.addresses import file_at
from warmbatch.storage.files.base import File
from warmbatch.storage.sorter import disk_sorter
from warmbatch.storage.store.base import Store
from warmbatch_worker.config.settings import Task
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name
from warmbatch_worker.result import Failure
from warmbatch_worker.startup_cache import digest_of


class InputFiles(list[tuple[str, File]]):
    """An input's files, each with its path within the input's folder. The path is empty if there is no folder."""

    def __str__(self) -> str:
        first_path = self[0][0]
        return first_path if len(self) == 1 else f"{first_path} and {len(self) - 1:,} more"


InputSource = str | File | InputFiles  # A string is the address of a file or a folder.


@dataclass(kw_only=True, eq=False)
class Input(ABC):
    """An opened input, which has been checked as a whole. Its rows can be read any number of times."""

    format: "JobFormat"
    options: InputOptions
    name: str
    model: str
    task: Task
    endpoint: str
    digest: str  # It covers all that decides the rows. Stored jobs are found by it, so its value must never change.
    prompt_spec: PromptSpec | None = None
    own_folder: str | None = None  # Its rows may name the images in this folder.

    @cached_property
    def allowed_images(self) -> AllowedImages:
        options = self.options
        path = options.allowed_local_media_path
        return AllowedImages(own_folder=self.own_folder, path=path, domains=options.allowed_media_domains)

    @cached_property
    def digest_with_images(self) -> str:
        """The digest, with the content of the files that the rows name as images, and the hosts that they may name."""
        parts = sorted(self.options.allowed_media_domains)
        if self.allowed_images.has_folder:
            with collecting_notes(quietly=True):
                images = (image for row in self._rows(seed=0) if row.request for image in row.request.images)
                if files := self.allowed_images.digest_of_files(image.address for image in images):
                    parts.append(files)
        return digest_of([self.digest, *parts]) if parts else self.digest

    def rows(self, seed: int) -> Iterator[Row]:
        """Yield the rows in input order. A repeated id refuses the input after the last row."""
        return _with_distinct_ids(ImageReader(self.allowed_images).rows(self._rows(seed)), self.format.row_terms)

    def check_fits_output(self, address: str) -> None:  # noqa: B027 (most outputs hold anything)
        """Refuse an output whose type of file cannot hold this input's rows."""

    def count_rows(self) -> int:
        with collecting_notes(quietly=True):
            return sum(1 for _ in self._rows(seed=0))

    def rows_for_job(self, store: Store, job: JobRecord) -> Iterator[Row]:
        """Yield the same rows, and meanwhile store whatever else the format needs to write the job's output."""
        rows = ImageReader(self.allowed_images, (store, job)).rows(self._rows_for_job(store, job))
        return _with_distinct_ids(rows, self.format.row_terms)

    @abstractmethod
    def _rows(self, seed: int) -> Iterator[Row]: ...

    def _rows_for_job(self, store: Store, job: JobRecord) -> Iterator[Row]:
        return self._rows(job.seed)


class JobFormat(ABC):
    """How a job reads its input and gives back its results. An instance holds no state."""

    name: str  # It begins a sentence, as "A table" does.
    row_terms: RowTerms
    file_types: tuple[str, ...]  # The output can have any of these.
    takes_several_files: bool = False
    # Whether each line of the input is a request that names its own model, or adapter, and endpoint.
    lines_are_requests: bool = False

    @abstractmethod
    def is_chosen_by(self, options: InputOptions) -> bool:
        """Return whether these options ask for this format."""

    @abstractmethod
    def is_format_of(self, job: JobRecord) -> bool:
        """Return whether this stored job has this format."""

    def input_files(self, source: InputSource) -> InputFiles:
        """Return the files that make up the input."""
        if isinstance(source, InputFiles):
            return source
        return InputFiles([("", file_at(source) if isinstance(source, str) else source)])

    def check_options(self, options: InputOptions) -> None:
        """Refuse options that would fail with any input, before there is one to open."""
        options.prompt_spec()  # It refuses the options that are only for tables.

    @abstractmethod
    def open_input(
        self, source: InputSource, options: InputOptions, model: str | None, expected: Expectations | None
    ) -> AbstractContextManager[Input]:
        """Open and check the input. With `expected`, the API has already chosen the model from its first rows."""

    def output_at(self, address: str) -> JobOutput:
        return OutputFile(file_at(address))

    def check_output(self, address: str) -> JobOutput:
        """Return the output, or refuse one that `export` would fail on, before any work is spent on it."""
        output = self.output_at(address)
        self._check_output_name(output)
        output.place.check_writable(option_name("output"))
        return output

    def file_type_of(self, output: JobOutput) -> str:
        """Return which of `file_types` a checked output gets."""
        return output.file_type if output.file_type in self.file_types else self.file_types[0]

    def _check_output_name(self, output: JobOutput) -> None:
        if output.file_type not in self.file_types:
            raise Refused(f"End the output in .{' or .'.join(self.file_types)}; not {output}.")

    @abstractmethod
    def export(
        self,
        store: Store,
        job: JobRecord,
        address: str,
        *,
        formula_guard: bool = True,
        placeholder: Failure | None = None,
    ) -> ResultSummary:
        """Write the job's results in input order, and return their summary.

        A job that is still running gives its finished rows. For one that has stopped without ending, `placeholder`
        stands for each row that has no result.
        """

    @abstractmethod
    def results(self, store: Store, job: JobRecord) -> Iterator[Result]:
        """Yield the same results as Python objects."""


def _with_distinct_ids(rows: Iterator[Row], terms: RowTerms) -> Iterator[Row]:
    """Yield the rows, and raise after the last one if two of them have the same id."""
    with disk_sorter() as by_id:
        for row in rows:
            if row.custom_id is not None:
                by_id.add(row.custom_id.encode(), row.line)
            yield row
        for (custom_id, line, _), (other_id, other_line, _) in pairwise(by_id):
            if custom_id == other_id:
                raise BadInput(
                    f"The {terms.id_name} {custom_id.decode()[:200]!r} is {terms.at(line)} and again "
                    f"{terms.at(other_line)}; give each row its own.",
                    "duplicate_custom_id",
                    other_line,
                )
