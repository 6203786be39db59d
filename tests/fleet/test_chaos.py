"""A seeded random mix of faults. CHAOS_FAULTS=500 makes it long, and CHAOS_SEED picks another mix."""

import os
import random
import time
from contextlib import suppress

import pytest
from redis import RedisError

from support.batches import write_batch
from support.fleet import TIMEOUT, plain, rows_of

pytestmark = pytest.mark.slow

FAULTS_A_ROUND = 25


class Chaos:
    def __init__(self, fleet, s3, seed):
        self.fleet, self.s3, self.dice = fleet, s3, random.Random(seed)
        self.workers, self.controllers, self.jobs, self.submits = [], [], [], []

    def keep_up(self, _=None):
        """What Kubernetes would do."""
        self.workers = [process for process in self.workers if process.poll() is None]
        self.controllers = [process for process in self.controllers if process.poll() is None]
        while len(self.workers) < 3:
            self.workers.append(self.fleet.worker("--max-num-seqs", 30, STEP_SECONDS=0.15, SKEW=self.skew()))
        while len(self.controllers) < 2:
            self.controllers.append(self.fleet.controller(SKEW=self.skew()))

    def skew(self):
        return self.dice.choice([-600, 0, 600])

    def strike(self):
        faults = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("fault_")]
        self.dice.shuffle(faults)
        for fault in (faults * FAULTS_A_ROUND)[:FAULTS_A_ROUND]:
            self.keep_up()
            if sum(not job.status().is_final for job in self.jobs) < 2:
                self.jobs.append(self.fleet.submit(plain(300), shard_rows=20))
            time.sleep(self.dice.uniform(0.3, 1.5))
            print(fault.__name__)
            fault(self.dice.randrange(6), self.dice.uniform(0.1, 1.5) * self.fleet.lease)

    def fault_kill_a_worker(self, which, seconds):
        self.workers[which % 3].kill()

    def fault_evict_a_worker(self, which, seconds):
        self.workers[which % 3].terminate()

    def fault_kill_a_controller(self, which, seconds):
        self.controllers[which % 2].kill()

    def fault_freeze_a_worker(self, which, seconds):
        self.freeze(self.workers[which % 3], self.fleet.lease + seconds / 2)

    def fault_freeze_a_controller(self, which, seconds):
        self.freeze(self.controllers[which % 2], seconds)

    def fault_flush_redis(self, which, seconds):
        self.fleet.redis.flushall()

    def fault_snapshot_redis(self, which, seconds):
        with suppress(RedisError):
            self.fleet.redis.save()

    def fault_restart_redis(self, which, seconds):
        self.fleet.server.kill()
        time.sleep(seconds / 2)
        self.fleet.server.start()

    def fault_cut_the_store_off(self, which, seconds):
        # Half the time requests go through, and only their replies are lost.
        self.s3.fault = lambda exchange: (which % 2 and exchange.forward(), exchange.hang_up())
        time.sleep(seconds)
        self.s3.fault = lambda exchange: False

    def fault_kill_a_submit(self, which, seconds):
        batch = write_batch(self.fleet.folder / "batch.jsonl", [row["body"] for row in rows_of(plain(12))])
        self.fleet.start("submit", batch, "--shard-rows", 2, DIE_BEFORE=f"shards/{which:08}").wait(TIMEOUT)

    def freeze(self, process, seconds):
        process.freeze()
        time.sleep(seconds)
        process.thaw()


@pytest.mark.parametrize("round", range(max(1, int(os.environ.get("CHAOS_FAULTS", 0)) // FAULTS_A_ROUND)))
def test_every_job_comes_back_whole(fleet, s3, round):
    chaos = Chaos(fleet, s3, f"{os.environ.get('CHAOS_SEED', 0)}/{round}")
    chaos.strike()
    for job in chaos.jobs:
        fleet.assert_whole(job, meanwhile=chaos.keep_up)
    whole = {job.id for job in chaos.jobs}
    halves = [fleet.client.job(status.job) for status in fleet.client.jobs() if status.job not in whole]
    assert halves
    assert all(half.wait(TIMEOUT, chaos.keep_up).state == "failed" and not fleet.stored_rows(half) for half in halves)
    assert not [
        event
        for process in fleet.processes
        if "submit" not in process.args
        for event in process.events()
        if event["event"] in ("worker_failed", "controller_failed")
    ]
