"""A whole job on a worker that DeepSpeed has split over two ranks."""

import psutil
import pytest

from support.batches import answers, completion, write_batch
from support.fleet import TIMEOUT, until
from support.workers import prompt_of

pytestmark = pytest.mark.slow


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_two_ranks_answer_as_one_and_a_killed_rank_loses_no_row(fleet, s3, run, output, model_folder, tmp_path):
    rows = [completion(prompt_of(1 + 3 * at), max_tokens=3 + at % 9, temperature=at % 2) for at in range(40)]
    assert run(rows, "--store", tmp_path / "alone").status == 0
    fleet.lease = 20
    fleet.controller()
    flags = "--tensor-parallel", 2, "--dtype", "float32", "--max-num-seqs", 4
    first = fleet.ready_worker(*flags, model=model_folder, main="warmbatch")
    (rank,) = psutil.Process(first.pid).children()
    services = {fleet.server.port, s3.server_port}
    assert services & {each.raddr.port for each in psutil.Process(first.pid).net_connections() if each.raddr}
    assert not services & {each.raddr.port for each in rank.net_connections() if each.raddr}
    assert {each.laddr.ip for each in rank.net_connections()} <= {"127.0.0.1", "::1"}

    rank.suspend()  # So rank 0 is sure to be waiting for it, in the middle of a shard.
    job = fleet.client.submit(write_batch(tmp_path / "fleet.jsonl", rows), model=str(model_folder), shard_rows=10)
    until(lambda: first.events("shard_started"))
    rank.kill()
    assert first.wait(TIMEOUT) == 1
    assert "Rank 1 was killed by signal 9" in first.events("worker_failed")[0]["message"]

    second = fleet.worker(*flags, model=model_folder, main="warmbatch")
    assert job.wait(2 * TIMEOUT).state == "completed"
    job.save(tmp_path / "two.jsonl")
    assert (answers(tmp_path / "two.jsonl"), fleet.stored_rows(job)) == (answers(output), list(range(40)))

    (rank,) = psutil.Process(second.pid).children()
    second.kill()
    until(lambda: is_gone(rank))
