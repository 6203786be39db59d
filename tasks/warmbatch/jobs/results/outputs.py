"""Where a job's results are written: one file, or a folder of numbered parts. Either appears whole or not at all."""

import gzip
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import PurePath
from typing import IO, cast

from warmbatch.storage.files.base import File, Folder, part_name
from warmbatch_worker.options import option_name

PART_ROWS = 250_000

# The file type that each ending of an output's name means.
FILE_TYPES = {
    ".parquet": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "xlsx",
}

OpenPart = Callable[[int], AbstractContextManager[IO[bytes]]]


class JobOutput(ABC):
    def __init__(self, place: File | Folder) -> None:
        self.place = place
        name = PurePath(str(place)).name.lower()
        self.is_gzipped = name.endswith(".gz")
        self.suffix = PurePath(name.removesuffix(".gz")).suffix

    def __str__(self) -> str:
        return str(self.place)

    @property
    def file_type(self) -> str | None:
        """Return the type that the name asks for, such as "csv", or None if it asks for no known one."""
        return FILE_TYPES.get(self.suffix)

    @abstractmethod
    def part_of(self, row: int) -> int:
        """Return the number of the part that holds this row of the output."""

    @abstractmethod
    def writing(self) -> AbstractContextManager[OpenPart]:
        """Yield a function that opens a part by its number, and compresses it if the name asks for that."""

    def write(self, content: Iterable[bytes]) -> None:
        """Replace the output with this content, as a single part."""
        with self.writing() as open_part, open_part(0) as file:
            file.writelines(content)

    @contextmanager
    def _open(self, file: File) -> Iterator[IO[bytes]]:
        with file.replace_whole(option_name("output")) as stream:
            if not self.is_gzipped:
                yield stream
                return
            with gzip.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=stream, mtime=0) as zipped:
                yield cast(IO[bytes], zipped)


class OutputFile(JobOutput):
    place: File

    def part_of(self, row: int) -> int:
        return 0

    @contextmanager
    def writing(self) -> Iterator[OpenPart]:
        yield lambda number: self._open(self.place)


class OutputFolder(JobOutput):
    """Its parts are Parquet, unless its own name ends as another file type's does."""

    place: Folder

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        if self.suffix not in FILE_TYPES:
            self.suffix = ".parquet"
            self.is_gzipped = False

    def part_of(self, row: int) -> int:
        return row // PART_ROWS

    @contextmanager
    def writing(self) -> Iterator[OpenPart]:
        ending = f"{self.suffix}.gz" if self.is_gzipped else self.suffix
        with self.place.replace_whole(option_name("output")) as make_part:
            yield lambda number: self._open(make_part(part_name(number, ending)))
