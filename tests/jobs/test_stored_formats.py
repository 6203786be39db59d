"""What a release stored opens whole in every later one. The folders here were written by those releases: never edit
them, and add one for each new format."""

import shutil
from pathlib import Path

import pytest

from support.batches import read_lines
from warmbatch.files.local import LocalFile
from warmbatch.formats.lines import open_lines
from warmbatch.jobs import records
from warmbatch.jobs.export import export
from warmbatch.jobs.history import Intent, find_or_create_job
from warmbatch.jobs.records import Limits
from warmbatch.store.directory import DirectoryStore


@pytest.mark.parametrize("version", range(1, records.FORMAT + 1))
def test_a_retried_job_is_found_again_and_exports_as_it_did(version, tmp_path, output):
    folder = shutil.copytree(Path(__file__).with_name(f"format-{version}"), tmp_path / "copy")
    store = DirectoryStore(folder / "store")
    model_version = read_lines(next(store.root.glob("jobs/*/pin.json")))[0]["model_version"]
    with open_lines(LocalFile(folder / "batch.jsonl")) as file:
        intent = Intent(file.name, file.digest(), "out", "model", model_version, "float32", 0, 1000, Limits())
    job = find_or_create_job(store, intent)
    export(store, job, LocalFile(output))
    assert job.retry == "length"
    assert read_lines(output) == read_lines(folder / "out.jsonl")
