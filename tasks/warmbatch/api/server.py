"""The API's process."""

import logging
import socket
from contextlib import suppress

import uvicorn

from warmbatch.api.app import make_app
from warmbatch.api.auth import ApiKeys
from warmbatch.api.context import Service
from warmbatch.errors import Unreachable, store_errors_refused
from warmbatch.fleet.events import log_event
from warmbatch_worker.errors import Refused

_GRACE_SECONDS = 20
# This is longer than load balancers keep an idle connection, so the server never closes one that they still use.
_IDLE_SECONDS = 75


def run_server(service: Service, keys: ApiKeys, host: str, port: int, made_key: str | None) -> None:
    """Serve until a signal comes. `made_key` is a key that was made for this start, and is shown in the log."""
    store = service.connection.store
    with store_errors_refused(), suppress(Unreachable):  # It may come up later, and requests get a 503 until then.
        store.prepare()
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise Refused(f"Cannot listen on {host}:{port}: {error.strerror}; choose another --port or --host.") from error
    # Connections inherit it. Without it, each reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    logging.getLogger("uvicorn").setLevel(logging.ERROR)
    config = uvicorn.Config(
        make_app(service, keys),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if made_key:
        log_event("api_key_made", f"No key was given, so one was made: WARMBATCH_API_KEY={made_key}", key=made_key)
        log_event("api_page", f"This address opens the status page with it: {address}/#key={made_key}")
    log_event("api_ready", f"The status page is at {address}/, and the API at {address}/v1.", address=address)
    uvicorn.Server(config).run([listener])
