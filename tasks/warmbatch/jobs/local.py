"""Dispatch on one machine: this thread drives the engine, and others feed it shards in order."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from warmbatch.jobs.chunks import ChunkLog
from warmbatch.jobs.pinning import pin_job
from warmbatch.jobs.records import Job
from warmbatch.jobs.run_shard import MOST_OPEN_SHARDS, answer, rows_left
from warmbatch.jobs.totals import Totals
from warmbatch.store.base import Store
from warmbatch_worker.errors import WarmbatchError
from warmbatch_worker.worker import Feed, Worker


def run_locally(store: Store, job: Job, shards: list[int], worker: Worker, on_stored: Callable[[Totals], None]) -> None:
    """Returns when the shards are done or the worker is stopped. `on_stored` is called from several threads."""
    pin = pin_job(store, job, worker.profile)
    errors: list[BaseException] = []

    def run(shard: int, feed: Feed) -> None:
        try:
            with closing(feed):
                log = ChunkLog(store, job.id, shard)
                for results in answer(rows_left(store, job, shard, log), job, pin, feed):
                    on_stored(log.append(results))
        except BaseException as error:  # A panic in the tokenizer's Rust code is no `Exception`.
            errors.append(error)
            worker.stop()

    def dispatch() -> None:
        try:
            with ThreadPoolExecutor(MOST_OPEN_SHARDS) as pool:
                for shard in shards:
                    if (feed := worker.open_feed()) is None:
                        break
                    pool.submit(run, shard, feed)
        except RuntimeError as error:
            errors.append(WarmbatchError(f"Cannot open another shard ({error}); allow more threads and run again."))
        finally:
            worker.stop()

    dispatcher = threading.Thread(target=dispatch)
    dispatcher.start()
    try:
        worker.serve()
    finally:
        dispatcher.join()
    if errors:
        raise errors[0]
