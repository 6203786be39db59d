"""`warmbatch doctor`: whether this machine is fit to be a worker, and what to fix."""

from collections.abc import Callable, Iterator
from typing import Annotated, Literal, NamedTuple

import typer

from warmbatch.cli.exits import Exit, leave_at_once, on_signal
from warmbatch.cli.flags import fleet_options as fleet
from warmbatch.cli.flags import options
from warmbatch.cli.flags.worker_flags import with_worker_flags
from warmbatch.cli.output.terminal import print_json, print_result
from warmbatch.doctor import check_libraries, check_redis, check_store
from warmbatch.models.resolve import check_worker_extra
from warmbatch.models.worker_options import WorkerOptions
from warmbatch_worker.errors import WarmbatchError
from warmbatch_worker.startup.doctor import Examination


class Finding(NamedTuple):
    check: str
    state: Literal["ok", "failed", "skipped"]
    message: str


@with_worker_flags
def doctor(
    *,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Check that this model can run, and fits.")] = None,
    flags: WorkerOptions,
    store: fleet.Store = None,
    broker: fleet.Broker = None,
    as_json: fleet.Json = False,
    config: options.Config = None,
) -> None:
    """Check a machine, and say what to fix. That covers the libraries, device, model's memory, store and Redis.

    Give it a worker's flags. It loads no weights, and exits with 1 if a check failed.
    """
    findings = []
    with on_signal(leave_at_once):
        for finding in _findings(model, flags, store, broker):
            findings.append(finding)
            if not as_json:
                print_result(f"{finding.state:<9}{finding.check:<11}{finding.message}")
    if as_json:
        print_json([finding._asdict() for finding in findings])
    raise typer.Exit(Exit.UNFINISHED if any(finding.state == "failed" for finding in findings) else Exit.SUCCEEDED)


def _findings(model: str | None, flags: WorkerOptions, store: str | None, broker: str | None) -> Iterator[Finding]:
    settings, opened = flags.settings(), []

    def open_device() -> str:
        check_worker_extra()
        opened.append(Examination(settings))
        return f"{opened[0].device_name}: {opened[0].device()}"

    yield _try("libraries", check_libraries)
    yield _try("device", open_device)
    if model is not None and opened:
        yield _try("model", lambda: opened[0].model(flags.find_models(model)))
    else:
        yield Finding("model", "skipped", "It needs the device." if model else "Give --model to check one.")
    for name, flag, address, check in ("store", "store", store, check_store), ("redis", "broker", broker, check_redis):
        skipped = Finding(name, "skipped", f"Give --{flag} to check it.")
        yield skipped if address is None else _try(name, check, address)


def _try(name: str, check: Callable[..., str], *arguments: str) -> Finding:
    try:
        return Finding(name, "ok", check(*arguments))
    except WarmbatchError as error:
        return Finding(name, "failed", str(error))
    except (ImportError, OSError) as error:
        return Finding(name, "failed", f"{error}; install that library again, or mend the file that it names.")
