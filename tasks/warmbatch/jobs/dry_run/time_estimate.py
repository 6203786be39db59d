"""How long a job would take on one worker, from the statistics of earlier jobs."""

from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from warmbatch.concurrency import in_parallel
from warmbatch.jobs.dry_run.token_count import Forecast
from warmbatch.jobs.progress.status import Status
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import CorruptRecord

_JOBS_READ = 200
_JOBS_USED = 10
_OUTPUT_COST = 1.5  # Of a generated token against one of a prompt: it also needs the output head, and a longer cache.


class Estimate(NamedTuple):
    seconds: float  # With answers as long as the earlier ones.
    seconds_at_most: float  # With every answer at its limit.
    startup_seconds: float
    jobs: int
    device: str


def estimate(store: Store, model: str, engine: str, dtype: str, job: Forecast) -> Estimate | None:
    if not (earlier := _history(store, model, engine, dtype)):
        return None
    usual = sum(each.tokens.completion for each in earlier) / sum(each.rows.succeeded for each in earlier)
    likely = min(job.most_output_tokens, job.certain_output_tokens + usual * job.open_rows)
    sooner, later = sorted(
        _seconds(earlier, job.computed_tokens, output) for output in (likely, job.most_output_tokens)
    )
    assert earlier[0].worker
    return Estimate(sooner, later, earlier[0].seconds.startup, len(earlier), earlier[0].worker.device)


def _history(store: Store, model: str, engine: str, dtype: str) -> list[Status]:
    """Newest first: the jobs whose figures cover all their rows, on the same kind of worker as the newest."""

    def read(job_id: str) -> Status | None:
        with suppress(CorruptRecord):
            return records.read(store, keys.statistics(job_id), Status)
        return None

    found: dict[tuple[str, str, str], list[Status]] = {}
    for each in filter(None, in_parallel(read, islice(store.folders(keys.JOBS), _JOBS_READ))):
        is_telling = each.tokens.prompt_computed and each.seconds.run and not each.rows.reused
        if (
            (by := each.worker)
            and is_telling
            and (each.model.name, by.engine) == (model, engine)
            and dtype in ("auto", by.dtype)
        ):
            found.setdefault((by.device, by.dtype, by.variant), []).append(each)
    return next(iter(found.values()), [])[:_JOBS_USED]


def _seconds(earlier: list[Status], prompt: float, output: float) -> float:
    """A job counts for more the larger it was, and the more alike its mix of reading and writing."""
    work = prompt + _OUTPUT_COST * output
    seconds = amount = 0.0
    for each in earlier:
        theirs = each.tokens.prompt_computed + _OUTPUT_COST * each.tokens.completion
        weight = 1 / (0.1 + abs(each.tokens.prompt_computed / theirs - prompt / max(1, work)))
        seconds += weight * each.seconds.run * max(1, len(each.workers))
        amount += weight * theirs
    return round(work * seconds / amount, 1)
