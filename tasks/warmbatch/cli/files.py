"""The files that a command names, checked before any work."""

from itertools import combinations

from warmbatch.addresses import file_at, overlap
from warmbatch.files.base import File
from warmbatch.jobs.export import check_output, output_at
from warmbatch.jobs.statistics import Figures
from warmbatch_worker.errors import Refused


def one_input(argument: str | None, flag: str | None) -> str:
    input = argument or flag
    if input is None or (argument and flag):
        raise Refused("Name the input once, after the command or with -i.")
    return input


def check_files(input: str | None, output: str | None, stats: str | None, is_table: bool) -> None:
    files = [None if address is None else output_at(address, is_table) for address in (input, output)]
    files.append(None if stats is None else file_at(stats))
    identities = [file.identity for file in files if file]
    if any(overlap(one, other) if is_table else one == other for one, other in combinations(identities, 2)):
        raise Refused(
            "The input, --output and --stats must be different files, and none inside the folder of another, or one "
            "would overwrite another."
        )
    if files[1]:
        check_output(files[1], is_table)
    if files[2]:
        files[2].check_writable("--stats")


def write_statistics(file: File, figures: Figures) -> None:
    with file.replace_whole("--stats") as stream:
        stream.write(figures.to_json())
