"""A model that stays loaded from one local job to the next, in processes of its own."""

import logging
from dataclasses import dataclass

from warmbatch.local.copies.worker import Copies
from warmbatch.local.workers.subprocess_worker import SubprocessWorker
from warmbatch.local.workers.worker import LocalWorker
from warmbatch.models.engine_selection import select_engine
from warmbatch.models.resolve import check_worker_extra
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.storage.store.base import Store
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.startup.copies import for_one_copy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WarmModel:
    models: Models
    worker: LocalWorker  # If its process has ended, the next job starts it again.
    store: Store  # It has the products of its start-up, and the jobs that have no other place.


def start_model(name: str, options: WorkerOptions, cache: Store) -> WarmModel:
    """Return once the model is warm. `cache` keeps the products of its start-up."""
    check_worker_extra()
    settings = options.settings()
    models = options.find_models(name)
    settings, note = select_engine(models, for_one_copy(models, settings), cache)
    if note:
        log.info(note)
    worker = Copies(settings, cache) if settings.separate_copies > 1 else SubprocessWorker(settings, cache)
    try:
        worker.load(models, [])
    except BaseException:
        worker.close()
        raise
    return WarmModel(models, worker, cache)
