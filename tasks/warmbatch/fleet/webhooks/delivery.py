"""Delivers the events at least once. Each team has a thread, so a dead receiver delays nothing but its own events."""

import base64
import hmac
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import httpx

from warmbatch.errors import StoreError, safe_message
from warmbatch.fleet.events import log_warning
from warmbatch.fleet.webhooks.outbox import GIVE_UP_SECONDS
from warmbatch.fleet.webhooks.receivers import Receiver
from warmbatch.storage import keys
from warmbatch.storage.store.base import Store, fetch

_TIMEOUT_SECONDS = 10.0
_MAX_PAUSE_SECONDS = 600.0


def subscribe(store: Store, receivers: dict[str, Receiver]) -> None:
    """Say in the store which teams have a receiver, so that whoever ends a job knows whether to announce it."""
    subscribed = set(store.names(keys.WEBHOOK_TEAMS))
    for team in receivers.keys() - subscribed:
        store.create(keys.webhook_subscription(team), [])
    for team in subscribed - receivers.keys():
        store.delete(keys.webhook_subscription(team))


class _Retry(NamedTuple):
    at: float
    pause: float


class Courier:
    """Takes one team's events to its receiver."""

    def __init__(self, store: Store, team: str, receiver: Receiver, poll_seconds: float) -> None:
        self._store = store
        self._team = team
        self._receiver = receiver
        self._poll_seconds = poll_seconds
        self._client = httpx.Client(timeout=_TIMEOUT_SECONDS)  # It follows no redirect.
        self._retries: dict[str, _Retry] = {}

    def start(self, is_leader: Callable[[], bool]) -> None:
        threading.Thread(target=self._run, args=(is_leader,), name="webhooks", daemon=True).start()

    def deliver_due(self) -> None:
        folder = keys.webhook_events(self._team)
        names = list(self._store.names(folder))
        self._retries = {name: self._retries[name] for name in names if name in self._retries}
        for name in names:
            retry = self._retries.get(name)
            if (retry and time.monotonic() < retry.at) or (body := fetch(self._store, folder + name)) is None:
                continue
            created_at, event_id = name.split("-")
            problem = self._post(event_id, body)
            is_given_up = retry and time.time() > int(created_at) + GIVE_UP_SECONDS
            if problem and (is_given_up or not retry):
                outlook = "Giving up" if is_given_up else "Trying again"
                message = f"The webhook of the team {self._team} failed: {problem}. {outlook}."
                log_warning("webhook_failed", message, team=self._team, id=event_id)
            if problem and not is_given_up:
                pause = min(_MAX_PAUSE_SECONDS, 2 * retry.pause if retry else self._poll_seconds)
                self._retries[name] = _Retry(time.monotonic() + pause, pause)
            else:
                self._store.delete(folder + name)

    def _run(self, is_leader: Callable[[], bool]) -> NoReturn:
        while True:
            if is_leader():
                try:
                    self.deliver_due()
                except StoreError:
                    pass  # The controller's loop reports it.
                except Exception as error:
                    log_warning("webhook_failed", f"Delivering events failed: {safe_message(error)}", team=self._team)
            time.sleep(self._poll_seconds)

    def _post(self, event_id: str, body: bytes) -> str | None:
        """Send the event, signed as Standard Webhooks says. Return what went wrong, without the address."""
        timestamp = str(int(time.time()))
        signature = hmac.digest(self._receiver.key, f"{event_id}.{timestamp}.".encode() + body, "sha256")
        headers = {
            "content-type": "application/json",
            "webhook-id": event_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        try:
            with self._client.stream("POST", self._receiver.url, content=body, headers=headers) as reply:
                return None if reply.is_success else f"it answered with status {reply.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            return f"it gave no answer ({type(error).__name__})"
