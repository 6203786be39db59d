"""A job's status. With Redis it takes a few requests whatever the job's size; without, one for each begun shard."""

import shlex
import time
from collections.abc import Iterator

from redis import RedisError

from warmbatch.fleet.redis.registry import WorkerInfo, read_workers, ready_groups, why_unmatched
from warmbatch.fleet.redis.state_cache import CachedJob, StateCache
from warmbatch.jobs import flags
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.progress.statistics import fleet_statistics
from warmbatch.jobs.progress.status import Shards, State, Status, final_status, unfinished_status
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.records import JobEnd, JobRecord, Manifest
from warmbatch.jobs.runner.pinning import read_pin
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store


def read_status(store: Store, board: StateCache | None, job: JobRecord, with_details: bool = True) -> Status:
    """The details of what it is waiting for name addresses, and workers that may be another team's."""

    def detailed(need: str, detail: str | None) -> str:
        return f"{need} ({detail.rstrip('.')})" if detail and with_details else need

    if status := final_status(store, job):
        return status
    wanted = flags.of_job(store, job.id)
    if not wanted and (status := final_status(store, job)):
        return status  # It has only just ended.
    manifest = records.read(store, keys.manifest(job.id), Manifest)
    now, cached, needs = time.time(), CachedJob(), []
    if not wanted:
        needs.append("the `warmbatch run` command that began it")
    elif flags.PAUSED in wanted and flags.VERDICT not in wanted:
        needs.append(f"`warmbatch resume {job.id}`")
    try:
        if board and wanted:
            now, (cached,) = board.now(), board.read_jobs([job.id])
            if not board.has_controller(now):
                needs.append("a controller: start `warmbatch controller` with the same --store and --broker")
    except RedisError as error:
        assert board
        needs.append(detailed("Redis", str(board.broker.explain(error))))
        board = None
    manifest_or_empty = manifest or Manifest([])
    progress = cached.progress or (JobProgress.from_store(store, job.id, manifest) if manifest else JobProgress())
    state, closing_at = _state(store, job, wanted, manifest, progress, now)
    running = len(cached.running_shards(now))
    if not running and (recent_error := cached.recent_error(now)):
        needs.append(detailed("the store", recent_error))
    if board and state == "in_progress" and flags.may_run(wanted) and not running:
        needs += [detailed(*each) for each in _worker_needed(store, board, job, cached, now, is_next=not needs)]
    summary = progress.summary()
    summary.merge(ResultSummary(manifest_or_empty.kept))
    total = sum(map(bool, manifest_or_empty.shard_rows))
    return unfinished_status(
        job,
        manifest_or_empty,
        fleet_statistics(store, job, manifest_or_empty, summary, progress.totals, now),
        state=state,
        closing_at=closing_at,
        paused=flags.PAUSED in wanted,
        waiting_for="; and ".join(needs) or None,
        shards=Shards(total=total, finished=total - progress.unfinished_count, running=running),
    )


def _state(
    store: Store, job: JobRecord, wanted: set[str], manifest: Manifest | None, progress: JobProgress, now: float
) -> tuple[State, float | None]:
    """And since when it has been closing."""
    if flags.VERDICT in wanted:
        verdict = flags.read_stop_reason(store, job.id)
        if verdict and verdict.state == "cancelled":
            return "cancelling", verdict.at or now
    elif manifest is None or not progress.is_complete:
        return "in_progress" if manifest else "validating", None
    end = records.read(store, keys.end(job.id), JobEnd)
    return "finalizing", end.ended_at if end else now


def _worker_needed(
    store: Store, board: StateCache, job: JobRecord, cached: CachedJob, now: float, is_next: bool
) -> Iterator[tuple[str, str | None]]:
    try:
        everyone = read_workers(board.redis, None, now)
    except RedisError:
        return
    workers = [worker for worker in everyone if worker.fleet == board.fleet and worker.model == job.model]
    groups = ready_groups(workers)
    if reason := why_unmatched(job, read_pin(store, job), groups):
        fate = f"; without one it fails in {max(0.0, cached.give_up_at - now):,.0f} s" if cached.give_up_at else ""
        yield f"a worker that matches: {reason}{fate}", None
    elif groups:
        yield from [("its turn on a worker", None)] * is_next
    elif any(worker.is_alive for worker in workers):
        yield f"a worker for {job.model} to warm up", None
    else:
        command = f"warmbatch worker --model {shlex.quote(job.model)}"
        yield f"a worker: start `{command}`", _clue(workers, everyone, board.fleet)


def _clue(gone: list[WorkerInfo], everyone: list[WorkerInfo], fleet: str) -> str | None:
    if gone and gone[0].last_failure:
        return f"the last one failed: {gone[0].last_failure.message}"
    living = [worker for worker in everyone if worker.is_alive]
    if models := sorted({worker.model for worker in living if worker.fleet == fleet}):
        return f"the live workers serve {', '.join(models)}"
    return "the live workers use another --store" if living else None
