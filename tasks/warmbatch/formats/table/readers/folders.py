"""Finds the files that hold a folder's table, in the layouts of Spark, DuckDB, pandas, `datasets` and our recipes."""

import posixpath
import re
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

from warmbatch.formats.table.values.cells import Kind
from warmbatch.formats.text_files import COMPRESSION_SUFFIXES, read_text
from warmbatch.notes import note
from warmbatch.storage.files.base import File, matches
from warmbatch.validation.json_text import parse_json
from warmbatch.validation.yaml_file import YamlFile
from warmbatch_worker.errors import BadRequest, Refused

KINDS: dict[str, Kind] = {
    ".csv": "CSV",
    ".tsv": "CSV",
    ".jsonl": "JSONL",
    ".ndjson": "JSONL",
    ".json": "JSONL",
    ".parquet": "Parquet",
    ".arrow": "Arrow",
    ".feather": "Arrow",
    ".xlsx": "Excel",
    ".xlsm": "Excel",
}
# A folder's table is its files of the first of these groups that it has. Beside others, JSON and Excel files describe
# the table. Hive and Athena give no extension.
_SUFFIXES_IN_TURN = (KINDS.keys() - {".json", ".xlsx", ".xlsm"}, {".json"}, {".xlsx", ".xlsm"}, {""})
_DESCRIPTIONS = ("dataset_dict.json", "dataset_info.json", "dataset_infos.json")

# In these, a log says which files count. The others hold rows that were deleted, replaced or never committed.
_LOGGED_TABLES = {
    "a Delta Lake table": r"_delta_log/",
    "an Iceberg table": r"metadata/[^/]*\.metadata\.json",
    "a Hudi table": r"\.hoodie/",
    "the output of a Spark stream": r"_spark_metadata/",
}
_OTHER_COMPRESSIONS = (".bz2", ".deflate", ".lz4", ".snappy", ".xz", ".zip")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def suffix_of(name: str) -> str:
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in COMPRESSION_SUFFIXES else path.suffix


def files_of_table(folder: str, found: dict[str, File]) -> list[tuple[str, File]]:
    """Return the files with their paths in the folder, in the order of their names, with numbers by value."""
    _check_has_no_log(folder, found)
    visible = [path for path in found if not any(map(_is_hidden, path.split("/")))]
    declared = _declared_data_files(visible, found)
    _check_compressions(folder, declared)
    declared = [path for path in declared if posixpath.basename(path) not in _DESCRIPTIONS]
    by_suffix = ([path for path in declared if suffix_of(path) in suffixes] for suffixes in _SUFFIXES_IN_TURN)
    tables = next(filter(None, by_suffix), [])
    if not tables:
        raise Refused(f"The folder {folder} holds no JSON, CSV, TSV, Parquet, Arrow or Excel file; check the path.")
    if others := sorted(set(visible) - set(tables)):
        more = f" and {len(others) - 1:,} more" if len(others) > 1 else ""
        note(f"Skipping {others[0]}{more} in {folder}.")
    tables.sort(key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), path))
    return [(path, found[path]) for path in tables]


def partition_values(path: str) -> dict[str, str | None]:
    """Return the columns that the `key=value` folders of a file's path stand for."""
    values: dict[str, str | None] = {}
    for part in path.split("/")[:-1]:
        if "=" in part:
            try:
                name, value = (unquote(text.encode(), errors="strict") for text in part.split("=", 1))
            except UnicodeError:
                raise Refused(f"The name of the folder {part!r} is not UTF-8 text; rename it.") from None
            values[name] = None if value == _NULL_PARTITION else value
    return values


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)


def _check_has_no_log(folder: str, found: dict[str, File]) -> None:
    for kind, mark in _LOGGED_TABLES.items():
        if any(re.search(f"(^|/){mark}", path) for path in found):
            raise Refused(
                f"{folder} holds {kind}, whose files may have rows that its log has removed; read it with its own "
                "library, and save its rows as plain Parquet."
            )


def _check_compressions(folder: str, paths: list[str]) -> None:
    for path in paths:
        stem, suffix = posixpath.splitext(path.lower())
        if suffix in _OTHER_COMPRESSIONS and suffix_of(stem) in KINDS:
            raise Refused(f"{folder} holds {path}, and only gzip and Zstandard are read; decompress or move it.")


def _declared_data_files(paths: list[str], found: dict[str, File]) -> list[str]:
    """Where a folder or one below it says which files are its data, leave out its other files."""
    for path in list(paths):
        directory, name = posixpath.split(path)
        prefix = f"{directory}/" if directory else ""
        if name == "README.md":
            patterns = _default_data_files(found[path])
        elif name == "state.json" and f"{prefix}dataset_info.json" in found:
            patterns = _saved_data_files(found[path])
        else:
            continue
        if patterns:
            paths = [each for each in paths if not each.startswith(prefix) or matches(each[len(prefix) :], patterns)]
    return paths


def _default_data_files(card: File) -> list[str]:
    """Return the patterns of the default configuration in a dataset card's header, if there is one."""
    configs = {}
    with suppress(Refused, KeyError, TypeError, AttributeError):  # Most READMEs are no dataset cards.
        if header := re.match(r"\s*---\n(.*?)\n---", read_text(card), re.DOTALL):
            configs = {
                "default" if config.get("default") else str(config["config_name"]): _patterns(config["data_files"])
                for config in YamlFile(str(card), header[1]).value["configs"]
            }
    if len(configs) > 1 and "default" not in configs:
        raise Refused(
            f"{card} lists the configurations {', '.join(configs)[:200]}, and none is the default; give the folder or "
            "the file of one of them."
        )
    return configs.get("default") or next(iter(configs.values()), [])


def _patterns(data_files: Any) -> list[str]:
    """Return the patterns. A card gives one, a list of them, or a list of splits that each have either."""
    if isinstance(data_files, str):
        return [data_files]
    if isinstance(data_files, dict):
        return _patterns(data_files["path"])
    return [pattern for each in data_files for pattern in _patterns(each)]


def _saved_data_files(state: File) -> list[str]:
    """Return the files that `save_to_disk` wrote last. Beside them lie older ones, and the caches of `map`."""
    try:
        return [each["filename"] for each in parse_json(read_text(state))["_data_files"]]
    except (BadRequest, KeyError, TypeError):
        raise Refused(f"{state} does not list the dataset's files; save the dataset again.") from None
