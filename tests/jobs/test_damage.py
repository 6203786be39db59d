"""Whatever happens to a stored byte, the output is right or there is none."""

import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.batches import drop_last_line
from support.fleet import TIMEOUT, plain
from support.scribe import scribe
from warmbatch import Client, WarmbatchError
from warmbatch.errors import CorruptRecord
from warmbatch.jobs.records import FORMAT, TokenLimits
from warmbatch.models import resolve
from warmbatch.recipes.state import batches
from warmbatch.storage import checksums, records
from warmbatch.storage.store.base import fetch
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch.teams import uploaded_files
from warmbatch_worker.checkpoints.source import ModelSource


@pytest.fixture
def answered(warmbatch, tmp_path, output, monkeypatch):
    """A finished job on a table, and the folder of its records."""
    monkeypatch.setattr(resolve, "start_worker", lambda *_: scribe("scribe", "v1"))
    monkeypatch.setattr(resolve, "find_model", lambda name, *_: ModelSource(name, "v1"))
    (table := tmp_path / "in.csv").write_text("text,other\nred,1\ngreen,2\n")
    assert warmbatch("run", table, "--model", "scribe", "--prompt", "{{ text }}", "-o", output).status == 0
    (folder,) = tmp_path.glob(".warmbatch/jobs/*")
    return Client(tmp_path / ".warmbatch").job(folder.name), folder


@pytest.mark.parametrize("pattern", ["chunks/*/*", "shards/*", "table/*", "[jmep]*.json"])
def test_no_changed_byte_reaches_the_results(answered, pattern):
    job, folder = answered
    right, noticed = list(job.results()), 0
    for path in folder.glob(pattern):
        sound = path.read_bytes()
        for place in range(0, len(sound), 5):
            path.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
            try:
                assert list(job.results()) == right
            except WarmbatchError as error:
                assert path.name in str(error) or "upgrade" in str(error)
                noticed += 1
        path.write_bytes(sound)
    assert noticed > 20


def test_a_table_piece_that_is_cut_short_is_noticed(answered):
    job, folder = answered
    piece = folder / "table/00000000.arrow"
    piece.write_bytes(pa.ipc.open_stream(piece.read_bytes()).schema.serialize().to_pybytes())
    with pytest.raises(CorruptRecord, match="table/"):
        list(job.results())


@given(st.binary(max_size=50), st.data())
def test_binary_content_comes_back_and_a_change_to_it_does_not(content, data):
    stored = bytearray(checksums.with_trailer("key", content + b"."))
    assert checksums.without_trailer("key", bytes(stored)) == content + b"."
    with pytest.raises(CorruptRecord):
        checksums.without_trailer("another key", bytes(stored))
    stored[data.draw(st.integers(0, len(content)))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(CorruptRecord):
        checksums.without_trailer("key", bytes(stored))


def test_a_recipes_rows_are_checked_and_stay_zstandard(tmp_path):
    store = DirectoryStore(tmp_path)
    batches.write(store, "rows.zst", ["Paris"])
    stored = fetch(store, "rows.zst")
    assert pa.CompressedInputStream(pa.BufferReader(stored), "zstd").read() == b'["Paris"]'
    (tmp_path / "rows.zst").write_bytes(stored.replace(b"Paris", b"Parma"))
    with pytest.raises(CorruptRecord, match=r"rows\.zst"):
        batches.require(store, "rows.zst", list[str])


@pytest.mark.parametrize("record", [TokenLimits(), TokenLimits(max_tokens=5)])
def test_a_reader_that_knows_no_checksums_reads_a_record(tmp_path, record):
    """Workers of format 4 share their jobs with today's during an upgrade."""
    records.write(store := DirectoryStore(tmp_path), "key", record)
    assert records.decode(TokenLimits, fetch(store, "key"), "key") == records.read(store, "key", TokenLimits) == record


def test_a_changed_file_of_the_api_is_not_handed_out(tmp_path):
    writer = uploaded_files.PartWriter(store := DirectoryStore(tmp_path), "team", "id")
    writer.add(b"an answer")
    file = uploaded_files.TeamFile(FORMAT, "team", "id", "out.jsonl", "batch_output", 0, 1, [writer.finish()])
    assert list(uploaded_files.read_blobs(store, file)) == [b"an answer"]
    next(tmp_path.rglob("00000000")).write_bytes(b"an Answer")
    with pytest.raises(CorruptRecord, match=r"out\.jsonl"):
        next(uploaded_files.read_blobs(store, file))


@pytest.mark.slow
def test_a_shard_that_lacks_its_last_line_fails_its_job_on_the_fleet(local_fleet):
    shutil.copytree(Path(__file__).with_name("format-4") / "store", local_fleet.store.root)
    jobs = [local_fleet.client.find("unfinished"), local_fleet.submit(plain(4))]
    for job in jobs:
        drop_last_line(local_fleet.store.root / f"jobs/{job.id}/shards/00000000.jsonl")
    jobs[0].resume()
    local_fleet.open_gate("later")
    local_fleet.controller()
    local_fleet.worker()
    for job in jobs:
        status = job.wait(TIMEOUT)
        assert (status.state, f"{job.id}/shards/00000000.jsonl is damaged" in status.error) == ("failed", True)
