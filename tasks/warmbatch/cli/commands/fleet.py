"""The commands that keep running: `worker`, `controller` and `up`. Only they load Celery."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warmbatch.cli.flags import fleet_options as fleet
from warmbatch.cli.flags import options
from warmbatch.cli.flags.worker_flags import with_worker_flags
from warmbatch.cli.output.logs import LogFormat, log_as_server
from warmbatch.fleet.redis.broker import Broker
from warmbatch.fleet.redis.leases import LEASE_SECONDS
from warmbatch.models.resolve import check_worker_extra, warm_up
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.source import MODEL, SKELETON
from warmbatch_worker.worker import Worker

if TYPE_CHECKING:
    from warmbatch.fleet.process import ProcessSettings


@with_worker_flags
def worker(
    *,
    model: fleet.WorkerModel,
    served_model_name: fleet.ServedModelName = None,
    follow_weights: fleet.FollowWeights = False,
    wait_for_weights: fleet.WaitForWeights = False,
    flags: WorkerOptions,
    stall_seconds: fleet.StallSeconds = 300,
    lease_seconds: fleet.LeaseSeconds = LEASE_SECONDS,
    port: fleet.Port = None,
    host: fleet.Host = None,
    log_format: fleet.Logs = "text",
    store: fleet.Store = None,
    broker: fleet.Broker = None,
    config: options.Config = None,
) -> None:
    """Warm a model once, then run the shards of job after job. SIGTERM hands them back."""
    from warmbatch.fleet.worker.process import WorkerProcess
    from warmbatch.fleet.worker.weight_updates import WeightUpdater

    check_worker_extra()
    name, settings = served_model_name or model, flags.settings(takes_new_weights=follow_weights or wait_for_weights)
    process = _process_settings(store, broker, host, port, lease_seconds, log_format)

    def start(store: Store, *callbacks: Any) -> tuple[Worker, WeightUpdater | None]:
        models = flags.find_models(model, SKELETON if wait_for_weights else MODEL)
        worker = warm_up(models, settings, store, *callbacks)
        return worker, WeightUpdater(
            store, name, models, worker, settings.scratch_dir
        ) if settings.takes_new_weights else None

    WorkerProcess(process, name, flags.revision or "main", stall_seconds).run(start)


def controller(
    *,
    match_wait: fleet.MatchWait = "30m",
    schedules: fleet.Schedules = None,
    service_account: fleet.ServiceAccount = None,
    lease_seconds: fleet.LeaseSeconds = LEASE_SECONDS,
    port: fleet.Port = None,
    host: fleet.Host = None,
    log_format: fleet.Logs = "text",
    store: fleet.Store = None,
    broker: fleet.Broker = None,
    config: options.Config = None,
) -> None:
    """Keep jobs and recipes moving, and fire schedules. It publishes the backlog, and is safe to run twice."""
    from warmbatch.fleet.controller.pod_deletion_cost import PodDeletionCosts
    from warmbatch.fleet.controller.process import ControllerProcess
    from warmbatch.schedules.definitions import read_declared
    from warmbatch.schedules.scheduler import ScheduleWatcher

    timekeeper = partial(ScheduleWatcher, None if schedules is None else read_declared(schedules))
    seconds = fleet.parse_duration("--match-wait", match_wait)
    pods = PodDeletionCosts(service_account) if service_account else None
    process = _process_settings(store, broker, host, port, lease_seconds, log_format)
    ControllerProcess(process, seconds, timekeeper, pods).run()


def up(
    *,
    model: fleet.TrialModels = None,
    folder: fleet.TrialFolder = Path(".warmbatch/trial"),
    s3: fleet.TrialS3 = False,
    workers: fleet.TrialWorkers = 1,
    port: fleet.TrialPort = None,
    config: options.Config = None,
) -> None:
    """Start a whole fleet on loopback for a trial. It has Redis, a store, a controller, workers and the API."""
    from warmbatch.local.dev_fleet import run_trial

    check_worker_extra()
    models = list(dict.fromkeys(model or [fleet.TRIAL_MODEL]))
    run_trial(folder.expanduser().absolute(), models, workers, s3, port)


def _process_settings(
    store: str | None, broker: str | None, host: str | None, port: int | None, lease_seconds: float, logs: LogFormat
) -> "ProcessSettings":
    from warmbatch.fleet.process import ProcessSettings

    store, broker = fleet.both_required(store, broker)
    if host and port is None:
        raise Refused("--host is where the probes listen; add --port.")
    settings = ProcessSettings(store, Broker.at(broker), host or "127.0.0.1", port, lease_seconds)
    log_as_server(logs)
    return settings
