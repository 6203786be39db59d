"""The job layer on a real store, with a fake engine."""

import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.batches import completion, read_lines, write_batch
from support.fake_worker import fake_worker
from warmbatch.errors import StoreError
from warmbatch.formats.openai.reader import read_rows
from warmbatch.formats.text_files import open_lines
from warmbatch.jobs.chunks import ChunkLog, read_results
from warmbatch.jobs.create.new_job import new_job
from warmbatch.jobs.create.resume import find_or_create_job
from warmbatch.jobs.finalize import finalize
from warmbatch.jobs.formats.registry import format_of_job
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.records import FORMAT, read_job
from warmbatch.jobs.shards import read_shard, shard_rows_by_text
from warmbatch.local.executor import run_shards
from warmbatch.storage import keys
from warmbatch.storage.files.local import LocalFile
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.errors import Refused
from warmbatch_worker.result import Failure

PROMPTS = [f"{at % 4} says {at}" if at % 4 else "one prompt for five rows" for at in range(20)]


class FailingStore(DirectoryStore):
    """Every write from the nth on fails. The first of them may have gone through all the same."""

    def __init__(self, root, writes, goes_through):
        super().__init__(root)
        self.writes, self.goes_through = iter(range(writes, -999, -1)), goes_through

    def create(self, key, content):
        left = next(self.writes)
        created = super().create(key, content) if left > 0 or (left == 0 and self.goes_through) else None
        if left <= 0:
            raise StoreError("gone")
        return created


def the_job(store):
    job = new_job(now=time.time(), input_name="batch", model="echo", model_version="1", shard_rows=6)
    return find_or_create_job(store, job, "fingerprint", "out")


def prepare(store, folder):
    batch = write_batch(folder / "batch", [completion(text, max_tokens=1 + at) for at, text in enumerate(PROMPTS)])
    job = the_job(store)
    with open_lines(LocalFile(batch)) as file:
        return job, shard_rows_by_text(store, job, read_rows(file, 0, None))


def work(store, job, manifest, worker=None):
    stored = []
    run_shards(
        store,
        job,
        manifest,
        list(JobProgress.from_store(store, job.id, manifest).unfinished_shards()),
        worker or fake_worker(),
        stored.append,
    )
    return sum(update.stored.rows for update in stored)


def assert_each_row_once(store, job, manifest, path):
    assert finalize(store, job, time.time())
    counters = format_of_job(job).export(store, job, str(path)).counters
    rows = [(row["custom_id"], row["response"]["body"]["choices"][0]["text"]) for row in read_lines(path)]
    assert rows == [(f"row-{at}", prompt) for at, prompt in enumerate(PROMPTS)]
    assert counters == JobProgress.from_store(store, job.id, manifest).counters
    assert counters.completion_tokens == sum(range(1, 21))


@pytest.mark.parametrize("goes_through", [False, True])
@pytest.mark.parametrize("writes", range(12))
def test_a_job_resumes_after_any_write_fails(tmp_path, output, writes, goes_through):
    failing = FailingStore(tmp_path / "store", writes, goes_through)
    with pytest.raises(StoreError, match="gone"):
        work(failing, *prepare(failing, tmp_path))

    store = DirectoryStore(failing.root)
    job, manifest = prepare(store, tmp_path)
    kept = JobProgress.from_store(store, job.id, manifest).counters.rows
    assert work(store, job, manifest) == len(PROMPTS) - kept
    assert_each_row_once(store, job, manifest, output)


def test_stopping_stores_all_that_finished_and_only_the_rest_runs_again(tmp_path, output):
    store = DirectoryStore(tmp_path / "store")
    job, manifest = prepare(store, tmp_path)
    started = set()

    def stop_once_a_row_finishes(engine):
        started.update(engine.running)
        if any(len(sample.tokens) + 1 == sample.params.max_tokens for sample in engine.running):
            worker.stop()

    worker = fake_worker(stop_once_a_row_finishes)
    stored = work(store, job, manifest, worker)
    assert 0 < stored == sum(sample.finished for sample in started) < len(PROMPTS)
    assert finalize(store, job, time.time()) is None

    started.clear()
    work(store, job, manifest, fake_worker(lambda engine: started.update(engine.running)))
    assert len(started) == len(PROMPTS) - stored
    assert_each_row_once(store, job, manifest, output)


def test_an_engine_that_fails_ends_the_run_with_its_error(tmp_path):
    store = DirectoryStore(tmp_path / "store")
    with pytest.raises(ZeroDivisionError):
        work(store, *prepare(store, tmp_path), fake_worker(lambda engine: 1 / 0))


def test_workers_on_the_same_shards_store_each_row_once(tmp_path, output):
    store = DirectoryStore(tmp_path / "store")
    job, manifest = prepare(store, tmp_path)
    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(lambda _: work(store, job, manifest), range(3))) == len(PROMPTS)
    assert_each_row_once(store, job, manifest, output)


def test_commands_that_start_together_join_one_job(tmp_path):
    store = DirectoryStore(tmp_path)
    with ThreadPoolExecutor(6) as pool:
        assert len({job.id for job in pool.map(lambda _: the_job(store), range(6))}) == 1


@given(writes=st.lists(st.tuples(st.integers(0, 2), st.sets(st.integers(0, 9))), max_size=8))
def test_the_first_result_for_a_row_is_the_one_that_stays(writes):
    with tempfile.TemporaryDirectory() as folder:
        store = DirectoryStore(Path(folder))
        writers, expected = [ChunkLog(store, "job", 0) for _ in range(3)], {}
        for turn, (writer, rows) in enumerate(writes):
            results = {row: Failure("code", f"turn {turn}") for row in rows}
            assert writers[writer].append(results).rows == len(rows - expected.keys())
            expected = results | expected
        log = ChunkLog(store, "job", 0)
        assert read_results(store, "job", 0, log.length) == expected
        assert log.counters.rows == len(expected)


def test_rows_with_one_prefix_are_neighbours_across_shards(tmp_path):
    store = DirectoryStore(tmp_path / "store")
    job, manifest = prepare(store, tmp_path)
    assert manifest.shard_rows == [6, 6, 6, 2]
    assert [row.request.prompts[0] for shard in range(4) for row in read_shard(store, job.id, shard)] == sorted(PROMPTS)


@pytest.mark.parametrize("row", [completion(n=1000, max_tokens=1000), completion("word" * 60_000, prompt_logprobs=20)])
def test_heavy_rows_make_smaller_shards(tmp_path, row):
    store = DirectoryStore(tmp_path / "store")
    with open_lines(LocalFile(write_batch(tmp_path / "batch", [row] * 5))) as file:
        assert shard_rows_by_text(store, the_job(store), read_rows(file, 0, None)).shard_rows == [
            2,
            2,
            1,
        ]


def test_a_worker_that_would_answer_differently_is_refused(tmp_path):
    store = DirectoryStore(tmp_path / "store")
    job, manifest = prepare(store, tmp_path)
    run_shards(store, job, manifest, [0], fake_worker(), print)
    with pytest.raises(Refused, match="dtype float32 and this machine chose bfloat16"):
        work(store, job, manifest, fake_worker(dtype="bfloat16"))


def test_a_damaged_chunk_is_named(tmp_path, output):
    store = DirectoryStore(tmp_path / "store")
    job, manifest = prepare(store, tmp_path)
    work(store, job, manifest)
    finalize(store, job, time.time())
    chunk = store.root / keys.chunk(job.id, 1, 0)
    chunk.write_bytes(chunk.read_bytes()[:-9])
    with pytest.raises(StoreError, match=keys.chunk(job.id, 1, 0)):
        format_of_job(job).export(store, job, str(output))
    assert not output.exists()


def test_a_job_in_a_later_format_is_refused(tmp_path):
    store = DirectoryStore(tmp_path)
    store.create(keys.job("new"), [json.dumps({"format": FORMAT + 1}).encode()])
    with pytest.raises(Refused, match="upgrade"):
        read_job(store, "new")
