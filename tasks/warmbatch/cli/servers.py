"""The commands that keep running: `worker`, `controller` and `up`. Only they load Celery."""

from pathlib import Path
from typing import TYPE_CHECKING

from warmbatch.cli import fleet_options as fleet
from warmbatch.cli import options
from warmbatch.cli.logs import LogFormat, log_as_server
from warmbatch.cli.worker_extra import check_worker_extra
from warmbatch.fleet.broker import Broker
from warmbatch.fleet.leases import LEASE_SECONDS
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.source import find_model
from warmbatch_worker.settings import WorkerSettings
from warmbatch_worker.startup import start_worker

if TYPE_CHECKING:
    from warmbatch.fleet.process import ProcessSettings


def worker(
    *,
    model: fleet.WorkerModel,
    revision: options.Revision = None,
    served_model_name: fleet.ServedModelName = None,
    token: options.Token = None,
    trust_remote_code: options.TrustRemoteCode = False,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    engine: options.Engine = "auto",
    max_model_len: options.MaxModelLen = None,
    max_num_seqs: options.MaxNumSeqs = WorkerSettings.max_num_seqs,
    max_num_batched_tokens: options.MaxNumBatchedTokens = None,
    kv_cache_memory_bytes: options.KvCacheMemoryBytes = None,
    threads: options.Threads = None,
    stall_seconds: fleet.StallSeconds = 300,
    lease_seconds: fleet.LeaseSeconds = LEASE_SECONDS,
    port: fleet.Port = None,
    host: fleet.Host = None,
    log_format: fleet.Logs = "text",
    store: fleet.Store = None,
    broker: fleet.Broker = None,
    config: options.Config = None,
) -> None:
    """Load and warm a model once, then run the shards of job after job. SIGTERM hands them back."""
    from warmbatch.fleet.worker_process import WorkerProcess

    check_worker_extra()
    process = _process_settings(store, broker, host, port, lease_seconds, log_format)
    settings = WorkerSettings(
        device, dtype, engine, max_model_len, max_num_seqs, max_num_batched_tokens, kv_cache_memory_bytes, threads
    )
    WorkerProcess(process, served_model_name or model, revision or "main", stall_seconds).run(
        lambda: start_worker(find_model(model, revision, token, trust_remote_code), settings)
    )


def controller(
    *,
    match_wait: fleet.MatchWait = "30m",
    lease_seconds: fleet.LeaseSeconds = LEASE_SECONDS,
    port: fleet.Port = None,
    host: fleet.Host = None,
    log_format: fleet.Logs = "text",
    store: fleet.Store = None,
    broker: fleet.Broker = None,
    config: options.Config = None,
) -> None:
    """Keep jobs moving: queue their shards, end them, and publish the backlog. It is safe to run twice."""
    from warmbatch.fleet.controller_process import ControllerProcess

    seconds = fleet.parse_duration("--match-wait", match_wait)
    ControllerProcess(_process_settings(store, broker, host, port, lease_seconds, log_format), seconds).run()


def up(
    *,
    model: fleet.WorkerModel = "HuggingFaceTB/SmolLM2-135M-Instruct",
    folder: fleet.TrialFolder = Path(".warmbatch/trial"),
    s3: fleet.TrialS3 = False,
    workers: fleet.TrialWorkers = 1,
    config: options.Config = None,
) -> None:
    """Start a whole fleet on loopback for a trial: Redis, a store, a controller and workers. Ctrl-C ends it."""
    from warmbatch.cli.trial import run_trial

    check_worker_extra()
    run_trial(folder.expanduser().absolute(), model, workers, s3)


def _process_settings(
    store: str | None, broker: str | None, host: str | None, port: int | None, lease_seconds: float, logs: LogFormat
) -> "ProcessSettings":
    from warmbatch.fleet.process import ProcessSettings

    if not store or not broker:
        raise Refused(
            "Give --store and --broker, or set WARMBATCH_STORE and WARMBATCH_BROKER; `warmbatch up` makes both."
        )
    if host and port is None:
        raise Refused("--host is where the probes listen; add --port.")
    settings = ProcessSettings(store, Broker.at(broker), host or "127.0.0.1", port, lease_seconds)
    log_as_server(logs)
    return settings
