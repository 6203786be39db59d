"""The files that a command names, checked before any work."""

from warmbatch.jobs.formats.base import JobFormat
from warmbatch.jobs.progress.statistics import CheckpointStatistics, Statistics
from warmbatch.storage.addresses import file_at
from warmbatch.storage.files.base import File
from warmbatch.storage.overwrites import Named
from warmbatch_worker.errors import Refused


def one_input(argument: str | None, flag: str | None) -> str:
    input = argument or flag
    if input is None or (argument and flag):
        raise Refused("Name the input once, after the command or with -i.")
    return input


def check_writable(output: str | None, stats: str | None, job_format: JobFormat) -> None:
    if output is not None:
        job_format.check_output(output)
    if stats is not None:
        file_at(stats).check_writable("--stats")


def outputs(output: str | None, stats: str | None) -> list[Named]:
    return [Named(flag, address) for flag, address in (("--output", output), ("--stats", stats)) if address]


def write_statistics(file: File, figures: Statistics | CheckpointStatistics) -> None:
    with file.replace_whole("--stats") as stream:
        stream.write(figures.to_json())
