"""Takes a job's input, in any format, from its address to its stored shards."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

from warmbatch.formats.openai.reader import Expectations
from warmbatch.formats.row import Row
from warmbatch.jobs.create.reuse import reuse_results
from warmbatch.jobs.formats.base import Input, InputSource
from warmbatch.jobs.formats.registry import format_for_options
from warmbatch.jobs.options import InputOptions
from warmbatch.jobs.records import JobRecord, Manifest
from warmbatch.jobs.shards import shard_rows_by_text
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
    store: Store, job: JobRecord, source: Input, guard: Callable[[Iterator[Row]], Iterator[Row]] = iter
) -> Manifest:
    """Store the input's rows as the job's shards. The rows pass through `guard`, which may raise to stop that."""
    earlier_job = source.options.reuse
    reuse = partial(reuse_results, store, job, earlier_job) if earlier_job else None
    return shard_rows_by_text(store, job, guard(source.rows_for_job(store, job)), reuse)
