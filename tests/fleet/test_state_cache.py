"""A job's progress in Redis, which processes of different releases share during a rolling upgrade."""

import json

import pytest

from warmbatch.fleet.redis.broker import Broker
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.jobs.counters import Counters
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.progress.reports import ShardReport
from warmbatch.jobs.progress.summary import ResultSummary


@pytest.fixture
def cache(redis_server):
    return StateCache(Broker.at(redis_server.url), "fleet", submit_lease_seconds=20)


def report(rows, finished):
    return ShardReport(finished=finished, chunks=1, summary=ResultSummary(Counters(succeeded=rows)), workers=[])


def test_progress_is_a_hexadecimal_mask_and_one_sum(cache):
    cache.post_progress("job", JobProgress(unfinished_mask=0b11010, finished=ResultSummary(Counters(succeeded=20))))
    mask, finished = json.loads(cache.redis.hget("warmbatch:fleet:job:job", "tally"))
    assert (mask, finished["totals"]["succeeded"], finished["causes"]) == ("1a", 20, [])
    (cached,) = cache.read_jobs(["job"])
    assert (list(cached.progress.unfinished_shards()), cached.progress.counters.rows) == ([1, 3, 4], 20)


def test_a_shard_counts_once_however_often_it_is_reported(cache):
    cache.post_progress("job", JobProgress(unfinished_mask=0b110, finished=ResultSummary(Counters(succeeded=10))))
    cache.post_report("job", 0, report(4, finished=False))  # A slow worker reports a shard that another has finished.
    cache.post_report("job", 1, report(10, finished=True))
    cache.post_report("job", 2, report(3, finished=False))
    (cached,) = cache.read_jobs(["job"])
    assert (cached.progress.counters.rows, sorted(cached.spent_reports)) == (23, [0, 1])

    cache.post_progress("job", cached.progress, cached.spent_reports)
    assert set(cache.redis.hkeys(cache.job_key("job"))) == {b"tally", b"news:2"}
    cache.post_report("job", 1, report(10, finished=True))
    (cached,) = cache.read_jobs(["job"])
    assert (cached.progress.counters.rows, list(cached.progress.unfinished_shards())) == (23, [2])
