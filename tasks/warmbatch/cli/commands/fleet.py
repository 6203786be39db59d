"""The commands that keep running: `worker`, `controller` and `up`. Only they load Celery."""

import signal
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from warmbatch.cli.exits import on_signal
from warmbatch.cli.flags.common import FleetFlags, Logs, seconds_from
from warmbatch.cli.output.logs import log_as_server
from warmbatch.fleet.options import seconds
from warmbatch.fleet.process import ProcessSettings
from warmbatch.fleet.redis.broker import Broker
from warmbatch.fleet.timings import LEASE_SECONDS
from warmbatch.fleet.worker.served_model import ServedModel
from warmbatch.models.resolve import check_worker_extra
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import Option, port_number, positive

DEV_FLEET_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class ProcessFlags(FleetFlags):
    """The flags that the worker and the controller share."""

    lease_seconds: Annotated[
        float, seconds_from(1, "How long a silent process keeps its work. Give all processes the same.")
    ] = LEASE_SECONDS
    port: Annotated[
        int | None, Option("Serve /healthz, /readyz and /metrics on this port.", metavar="PORT", check=port_number)
    ] = None
    host: Annotated[str | None, Option("Where --port listens. The default is 127.0.0.1.", metavar="ADDRESS")] = None
    log_format: Logs = "text"

    def settings(self) -> ProcessSettings:
        store, broker = self.require_both()
        if self.host and self.port is None:
            raise Refused("--host is where the probes listen; add --port.")
        return ProcessSettings(
            store=store,
            broker=Broker.at(broker),
            host=self.host or "127.0.0.1",
            port=self.port,
            lease_seconds=self.lease_seconds,
        )


def worker(
    *,
    model: ServedModel,
    stall_seconds: Annotated[
        float, seconds_from(1, "A step this long fails /healthz, and one twice as long ends the worker.")
    ] = 300,
    process: ProcessFlags,
) -> None:
    """Warm a model once, then run the shards of job after job. SIGTERM hands them back."""
    from warmbatch.fleet.worker.process import WorkerProcess

    check_worker_extra()
    start = partial(model.start, model.settings())
    settings = process.settings()
    log_as_server(process.log_format)
    WorkerProcess(settings, model.name, model.revision, stall_seconds).run(start)


def controller(
    *,
    match_wait: Annotated[
        str,
        Option("Fail a job after this long if its model has workers but none matches.", metavar="TIME", check=seconds),
    ] = "30m",
    schedules: Annotated[
        str | None, Option("Keep the declared schedules as this YAML file has them.", metavar="FILE")
    ] = None,
    service_account: Annotated[
        Path | None, Option("A pod's service account. With it, Kubernetes removes idle workers first.", metavar="DIR")
    ] = None,
    webhooks: Annotated[
        str | None, Option("A YAML file with the address and the secret of each team's webhook.", metavar="FILE")
    ] = None,
    work_memory: Annotated[
        int, Option("The most memory for reading one input, or for one recipe's steps.", metavar="MIB", check=positive)
    ] = 2048,
    work_timeout: Annotated[
        str, Option("The longest time for reading one input, or for one recipe's steps.", metavar="TIME", check=seconds)
    ] = "6h",
    process: ProcessFlags,
) -> None:
    """Keep jobs and recipes moving, and fire schedules. It publishes the backlog, and is safe to run twice."""
    from warmbatch.fleet.controller.pod_deletion_cost import PodDeletionCosts
    from warmbatch.fleet.controller.process import ControllerProcess
    from warmbatch.fleet.schedules.declared import read_declared
    from warmbatch.fleet.webhooks.receivers import read_receivers
    from warmbatch.isolated.pool import ProcessPool

    receivers = read_receivers(webhooks) if webhooks else None
    declared = None if schedules is None else read_declared(schedules)
    pods = PodDeletionCosts(service_account) if service_account else None
    settings = process.settings()
    log_as_server(process.log_format)
    ControllerProcess(
        settings,
        match_wait=seconds(match_wait),
        declared_schedules=declared,
        pods=pods,
        pool=ProcessPool(memory_bytes=work_memory * 2**20, seconds=seconds(work_timeout)),
        receivers=receivers,
    ).run()


def up(
    *,
    model: Annotated[
        list[str] | None,
        Option(f"A model to serve. The default is {DEV_FLEET_MODEL}.", metavar="NAME", one_per_line=True),
    ] = None,
    folder: Annotated[
        Path, Option("Where the fleet keeps its jobs, and its variables in DIR/env.", metavar="DIR")
    ] = Path(".warmbatch/trial"),
    s3: Annotated[bool, Option("Keep jobs in a MinIO server instead of a directory.")] = False,
    workers: Annotated[
        int, Option("The number of workers for each model. They share the cores.", metavar="N", check=positive)
    ] = 1,
    port: Annotated[
        int | None, Option("The API's port. The default is a free one.", metavar="PORT", check=port_number)
    ] = None,
) -> None:
    """Start a development fleet on loopback. It has Redis, a store, a controller, workers and the API."""
    from warmbatch.cli.output.dev_fleet_report import show_how_to_use
    from warmbatch.local.dev_fleet import dev_fleet

    check_worker_extra()
    models = list(dict.fromkeys(model or [DEV_FLEET_MODEL]))
    with (
        on_signal(lambda _: sys.exit(0), also=[signal.SIGHUP]),
        dev_fleet(folder.expanduser().absolute(), models, workers_per_model=workers, s3=s3, api_port=port) as fleet,
    ):
        show_how_to_use(fleet, models[0])
        fleet.watch()
