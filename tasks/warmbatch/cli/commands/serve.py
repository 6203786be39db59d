"""`warmbatch serve`. Only it loads FastAPI."""

import ipaddress
import os
import secrets
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from warmbatch.cli.exits import on_signal
from warmbatch.cli.flags import fleet_options as fleet
from warmbatch.cli.flags import options
from warmbatch.cli.flags.options import count
from warmbatch.cli.output.logs import log_as_server
from warmbatch.fleet.connection import Connection
from warmbatch_worker.errors import Refused


def serve(
    more_models: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="Further models.")] = None,
    *,
    model: Annotated[list[str], Option(metavar="NAME", help="A name that workers serve, and requests may use.")],
    alias: Annotated[
        list[str] | None, Option(metavar="NAME=MODEL", help="Another name for one, such as gpt-4o-mini=MODEL.")
    ] = None,
    adapter: Annotated[  # WARMBATCH_ADAPTER belongs to workers.
        list[str] | None,
        Option(metavar="NAME=MODEL", help="An adapter that the workers of one have.", allow_from_autoenv=False),
    ] = None,
    port: Annotated[int, Option(min=1, max=65535, metavar="P", help="For the API and the page.")] = 8000,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but loopback needs a key of yours.")] = "127.0.0.1",
    teams: Annotated[
        Path | None, Option(metavar="FILE", help="Teams, keys and limits; read again as it changes.")
    ] = None,
    max_file_bytes: Annotated[int, count("The largest upload.")] = 8 * 2**30,
    max_queued_rows: Annotated[int, count("A team's unfinished rows, unless --teams says otherwise.")] = 50_000_000,
    log_format: fleet.Logs = "text",
    store: fleet.Store = None,
    broker: fleet.Broker = None,
    config: options.Config = None,
) -> None:
    """Serve OpenAI's Batch API and the status page. It is safe to run several.

    The key is in WARMBATCH_API_KEY. Without that or --teams, one is made and shown.
    """
    from warmbatch.api.auth import Keys
    from warmbatch.api.context import Service
    from warmbatch.api.server import run_server

    given_key, made_key = os.environ.get("WARMBATCH_API_KEY"), None
    if not given_key and not teams:
        if not _is_loopback(host):  # Such a server's log is seldom private, and its replicas need one key.
            raise Refused(f"A server on {host} needs a key that you keep; set WARMBATCH_API_KEY, or give --teams.")
        made_key = secrets.token_hex(24)
    keys = Keys(given_key or made_key, teams, max_queued_rows)
    models = _models([*model, *(more_models or [])], {"--alias": alias or [], "--adapter": adapter or []})
    adapters = frozenset(each.partition("=")[0] for each in adapter or [])
    service = Service(Connection(*fleet.both_required(store, broker), hurried=True), models, max_file_bytes, adapters)
    log_as_server(log_format)
    with on_signal(lambda _: sys.exit(0)):  # Uvicorn passes a signal on, once it has finished its requests.
        run_server(service, keys, host, port, made_key)


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _models(names: list[str], further: dict[str, list[str]]) -> dict[str, str]:
    if not all(name.strip() for name in names):
        raise Refused("--model is empty; give the name that workers serve.")
    models = {name: name for name in names}
    for flag, (name, _, model) in ((flag, each.partition("=")) for flag, given in further.items() for each in given):
        if not name or name in models or model not in names:
            raise Refused(f"Each {flag} must be NAME=MODEL, with a new name and one of --model; not {name}={model}.")
        models[name] = model
    return models
