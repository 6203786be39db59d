"""The model that a fleet's worker serves: its options, and how it is loaded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from warmbatch.fleet.worker.weight_updates import WeightUpdater
from warmbatch.models.resolve import warm_up
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.storage.store.base import Store
from warmbatch_worker.checkpoints.source import MODEL, SKELETON, Models
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.options import Option
from warmbatch_worker.ranks.group import OnLost
from warmbatch_worker.worker import Worker

SelectEngine = Callable[[Models, WorkerSettings], WorkerSettings]


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    model: Annotated[str, Option("A hub id, a folder, or an s3:// address that `stage` filled.", metavar="NAME")]
    served_model_name: Annotated[
        str | None, Option("The name that jobs ask for. The default is --model.", metavar="NAME")
    ] = None
    follow_weights: Annotated[bool, Option("Take the weights that `warmbatch weights publish` stores.")] = False
    wait_for_weights: Annotated[bool, Option("Follow weights, and load none of --model's own.")] = False
    worker_options: WorkerOptions

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def revision(self) -> str:
        return self.worker_options.revision or "main"

    def settings(self) -> WorkerSettings:
        """Return the worker's settings, or refuse options that conflict."""
        return self.worker_options.settings(takes_new_weights=self.follow_weights or self.wait_for_weights)

    def start(
        self,
        settings: WorkerSettings,
        store: Store,
        select: SelectEngine,
        on_lost: OnLost,
        on_phase: Callable[[str], None],
    ) -> tuple[Worker, WeightUpdater | None]:
        """Warm the model up. Return its worker, and what gives it published weights if it follows them."""
        models = self.worker_options.find_models(self.model, SKELETON if self.wait_for_weights else MODEL)
        worker = warm_up(models, select(models, settings), store, on_lost, on_phase)
        if not settings.takes_new_weights:
            return worker, None
        return worker, WeightUpdater(
            store, model=self.name, base=models, worker=worker, scratch_dir=settings.scratch_dir
        )
