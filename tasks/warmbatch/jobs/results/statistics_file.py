"""The file of statistics that a user may ask for beside an output."""

import msgspec

from warmbatch.storage import records
from warmbatch.storage.addresses import file_at
from warmbatch.storage.overwrites import NamedPath
from warmbatch_worker.options import option_name


def check_statistics_file(address: str | None) -> None:
    if address is not None:
        file_at(address).check_writable(option_name("stats"))


def write_statistics(address: str, statistics: msgspec.Struct) -> None:
    with file_at(address).replace_whole(option_name("stats")) as stream:
        stream.write(records.encode_indented(statistics))


def named_outputs(output: str, stats: str | None) -> list[NamedPath]:
    """Return the files that a run writes, for `check_overwrites`."""
    outputs = [NamedPath(option_name("output"), output)]
    if stats:
        outputs.append(NamedPath(option_name("stats"), stats))
    return outputs
