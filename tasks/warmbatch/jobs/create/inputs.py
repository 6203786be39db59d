"""Takes a job's input, in any format, from its address to its stored shards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from warmbatch.formats.openai.reader import Expectations
from warmbatch.formats.row import Row
from warmbatch.jobs.counters import Counters
from warmbatch.jobs.create.history import History
from warmbatch.jobs.create.reuse import EarlierJobs, reuse_results
from warmbatch.jobs.formats.base import Input, InputSource
from warmbatch.jobs.formats.registry import format_for_options
from warmbatch.jobs.options import InputOptions
from warmbatch.jobs.records import JobRecord, Manifest, read_job
from warmbatch.jobs.shards import shard_rows_by_text
from warmbatch.notes import note
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name


def open_input(
    source: InputSource, options: InputOptions, model: str | None, expected: Expectations | None = None
) -> AbstractContextManager[Input]:
    """Open and check the input in the format that the options ask for. With `expected`, the model is chosen already."""
    if options.adapters and (not model or model in options.adapters):
        raise Refused(f"Rows choose among the adapters of one model; name that base with {option_name('model')}.")
    return format_for_options(options).open_input(source, options, model, expected)


def shard_input(
    store: Store,
    job: JobRecord,
    source: Input,
    guard: Callable[[Iterator[Row]], Iterator[Row]] = iter,
    histories: Sequence[History] = (),
) -> Manifest:
    """Store the input's rows as the job's shards. The rows pass through `guard`, which may raise to stop that.

    They take what results they can from the job that the options name, or else from the first history that has any.
    """

    def reuse(sizes: list[int]) -> Counters:
        named = source.options.reuse
        earlier = earlier_jobs(store, source, histories, sum(sizes))
        reused = reuse_results(store, job, earlier, len(sizes))
        if named and not reused.rows:
            note(f"Job {named} has none of these rows with the same options, so none is reused.")
        return reused

    return shard_rows_by_text(store, job, guard(source.rows_for_job(store, job)), reuse)


def earlier_jobs(store: Store, source: Input, histories: Sequence[History], rows: int) -> EarlierJobs:
    """Return the jobs whose results a new one with so many rows may take."""
    if named := source.options.reuse:
        return EarlierJobs(store, [read_job(store, named)])
    found = (EarlierJobs(each.store, each.worth_reading(rows, source.prompt_spec)) for each in histories)
    return next((each for each in found if each.jobs), EarlierJobs(store, []))
