"""`warmbatch serve`. Only it loads FastAPI."""

import os
import secrets
import sys

from warmbatch.api.options import ServerOptions
from warmbatch.cli.exits import on_signal
from warmbatch.cli.flags.common import FleetFlags, Logs
from warmbatch.cli.output.logs import log_as_server
from warmbatch.fleet.connection import Connection
from warmbatch.jobs.options import MediaOptions
from warmbatch_worker.errors import Refused


def serve(*, options: ServerOptions, media: MediaOptions, log_format: Logs = "text", fleet: FleetFlags) -> None:
    """Serve OpenAI's Batch API and the status page. It is safe to run several.

    The key is in WARMBATCH_API_KEY. Without that or --teams, one is made and shown.
    """
    from warmbatch.api.auth import ApiKeys
    from warmbatch.api.context import Service
    from warmbatch.api.server import run_server

    given_key = os.environ.get("WARMBATCH_API_KEY")
    made_key = None if given_key or options.teams else _make_key(options)
    keys = ApiKeys(given_key or made_key, options)
    models = options.models_by_name()
    connection = Connection(*fleet.require_both(), fail_fast=True)
    service = Service(connection, models, options.max_file_bytes, options.adapter_names, media)
    log_as_server(log_format)
    with on_signal(lambda _: sys.exit(0)):  # Uvicorn passes a signal on, once it has finished its requests.
        run_server(service, keys, options.host, options.port, made_key)


def _make_key(options: ServerOptions) -> str:
    if not options.is_loopback:  # Such a server's log is seldom private, and its replicas need one key.
        raise Refused(f"A server on {options.host} needs a key that you keep; set WARMBATCH_API_KEY, or give --teams.")
    return secrets.token_hex(24)
