"""What a release stored opens whole in every later one. The folders here were written by those releases: never edit
them, and add one for each format that is released."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from safetensors.numpy import load_file

from support import servers
from support.batches import drop_last_line, read_lines
from support.fleet import Fleet, gated
from warmbatch import Client, Refused
from warmbatch.formats.text_files import open_lines
from warmbatch.jobs.create.new_job import new_job
from warmbatch.jobs.create.resume import find_or_create_job, job_fingerprint
from warmbatch.jobs.formats.registry import format_of_job
from warmbatch.models.published_weights import published
from warmbatch.storage import keys
from warmbatch.storage.archives import restore_files
from warmbatch.storage.files.local import LocalFile
from warmbatch.storage.store.directory import DirectoryStore

RELEASED = [4]


@pytest.mark.parametrize("version", RELEASED)
def test_a_retried_job_is_found_again_and_exports_as_it_did(version, tmp_path, output):
    folder = shutil.copytree(Path(__file__).with_name(f"format-{version}"), tmp_path / "copy")
    store = DirectoryStore(folder / "store")
    pins = (read_lines(path)[0] for path in store.root.glob("jobs/*/pin.json"))
    model_version = next(pin["model_version"] for pin in pins if pin["engine"] == "planned")
    with open_lines(LocalFile(folder / "batch.jsonl")) as file:
        new = new_job(
            now=0, input_name=file.name, model="model", model_version=model_version, input_digest=file.digest()
        )
    job = find_or_create_job(store, new, job_fingerprint(new, dtype="float32"), "out")
    format_of_job(job).export(store, job, str(output))
    assert job.retry == "length"
    assert read_lines(output) == read_lines(folder / "out.jsonl")


@pytest.mark.parametrize("version", RELEASED)
def test_the_client_reads_and_deletes_the_jobs_of_run(version, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name(f"format-{version}"), tmp_path / "copy")
    client = Client(folder / "store")
    retry, first = (status for status in client.jobs() if status.model.name == "model")
    assert (retry.state, retry.retry_of, retry.rows.total) == ("completed", first.job, 5)
    assert [result.line for result in client.job(retry.job).results()] == read_lines(folder / "out.jsonl")
    with pytest.raises(Refused, match=retry.job):
        client.job(first.job).delete()
    client.job(first.job).delete(with_retries=True)
    assert not [status for status in client.jobs() if status.model.name == "model"]


@pytest.mark.parametrize("version", RELEASED)
def test_submitted_jobs_read_as_they_did(version):
    folder = Path(__file__).with_name(f"format-{version}")
    for job_id, then in json.loads((folder / "submitted.json").read_text()).items():
        job = Client(folder / "store").job(job_id)
        then["status"]["shards"]["repeated"] = 0
        assert then["status"].items() <= msgspec.to_builtins(job.status()).items()
        assert [result.line for result in job.results()] == then["lines"]


@pytest.mark.slow
@pytest.mark.parametrize("version", RELEASED)
def test_a_paused_job_is_finished_by_todays_fleet(version, tmp_path):
    store = shutil.copytree(Path(__file__).with_name(f"format-{version}") / "store", tmp_path / "store")
    with servers.Redis(tmp_path / "redis") as server, Fleet(tmp_path, store, server) as fleet:
        job = fleet.client.find("unfinished")
        assert (job.status().paused, job.status().rows.succeeded) == (True, 2)
        job.prompts = gated(4, "later")
        job.resume()
        fleet.open_gate("later")
        fleet.controller()
        fleet.worker()
        fleet.assert_whole(job)


@pytest.mark.parametrize("version", RELEASED)
def test_tables_and_embeddings_read_as_they_did(version, tmp_path):
    folder = Path(__file__).with_name(f"format-{version}")
    for job_id, rows in json.loads((folder / "tables.json").read_text()).items():
        job = Client(folder / "tables").job(job_id)
        assert [result.line for result in job.results()] == rows
        assert job.save(tmp_path / ("out.jsonl" if "response" in rows[0] else "out.parquet")) == len(rows)


def test_published_weights_are_found_and_restored(tmp_path):
    store = DirectoryStore(Path(__file__).with_name("format-4") / "tables")
    (only,) = published(store, "policy")
    assert restore_files(store, keys.weights("policy", only.version), tmp_path)
    assert load_file(tmp_path / "model.safetensors")["weight"].tolist() == [0, 1, 2, 3]


PROMPTS = gated(6)
TABLE = ["table.csv", "--raw", "--prompt", "{{ text }}", "--max-tokens", "2"]


@pytest.fixture
def interrupted(tmp_path):
    """Stores in which format 4 had answered every other row of a Batch file and a table, or had not finished a cut."""
    return shutil.copytree(Path(__file__).with_name("format-4") / "interrupted", tmp_path / "copy")


def run_again(folder, *arguments):
    (folder / "go").touch()
    command = [sys.executable, "-m", "support.fleet_main", "run", *arguments, "--model", "echo", "--shard-rows", "4"]
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = os.environ | {"GATES": str(folder), "PYTHONPATH": os.pathsep.join(paths)}
    files = ["-o", "out.jsonl", "--stats", "stats.json"]
    return subprocess.run([*command, *files], cwd=folder, env=variables, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["batch.jsonl"], TABLE], ids=["batch", "table"])
def test_an_interrupted_run_of_format_4_resumes_with_the_same_command(interrupted, arguments):
    done = run_again(interrupted, *arguments, "--store", "store")
    assert done.returncode == 0, done.stderr
    assert json.loads((interrupted / "stats.json").read_text())["rows"]["reused"] == 3
    rows = read_lines(interrupted / "out.jsonl")
    if arguments == TABLE:
        assert [(row["n"], row["output"]) for row in rows] == [(str(at), text) for at, text in enumerate(PROMPTS)]
    else:
        assert [row["response"]["body"]["choices"][0]["text"] for row in rows] == PROMPTS


@pytest.mark.slow
def test_a_cut_that_format_4_did_not_finish_is_made_afresh(interrupted):
    """Its shards are made to differ from today's, as another division of the rows would."""
    first, second = sorted(interrupted.glob("uncut/jobs/*/shards/*"))
    first.write_bytes(second.read_bytes())
    assert run_again(interrupted, *TABLE, "--store", "uncut").returncode == 0
    assert [row["output"] for row in read_lines(interrupted / "out.jsonl")] == PROMPTS


@pytest.mark.slow
def test_a_shard_of_format_4_that_lacks_its_last_line_is_named(interrupted):
    for shard in interrupted.glob("store/jobs/*/shards/00000001.jsonl"):
        drop_last_line(shard)
    done = run_again(interrupted, "batch.jsonl", "--store", "store")
    assert (done.returncode, "shards/00000001.jsonl is damaged" in done.stderr) == (1, True), done.stderr
