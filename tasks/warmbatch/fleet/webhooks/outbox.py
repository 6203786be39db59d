"""The events that are still to be delivered. Each is stored before what it announces is taken off the fleet's list."""

from typing import Any

import msgspec

from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.records import JobRecord
from warmbatch.recipes.state.records import Run
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.startup_cache import digest_of

GIVE_UP_SECONDS = 3 * 86400  # As OpenAI does.

_SCHEDULE_LABEL = "schedule"


def announce_job(store: Store, job: JobRecord, status: Status) -> None:
    """A recipe's own jobs are left out, since its run is announced."""
    labels = job.options.labels
    if job.input_name == f"recipe {labels.get('recipe')}":
        return
    events = {f"batch.{status.state}": {"id": f"batch_{job.id}"}}
    if (schedule := labels.get(_SCHEDULE_LABEL)) and not job.retry and not job.input_file:
        events[f"schedule_run.{status.state}"] = {"id": f"batch_{job.id}", "schedule": schedule}
    _add(store, job.options.team, events, status.ended_at or job.created_at)


def announce_run(store: Store, run: Run, state: str, at: float) -> None:
    events = {f"recipe_run.{state}": {"id": run.id, "recipe": run.name}}
    if schedule := run.options.labels.get(_SCHEDULE_LABEL):
        events[f"schedule_run.{state}"] = {"id": run.id, "schedule": schedule}
    _add(store, keys.DEFAULT_TEAM, events, at)


def announce_failed_launch(store: Store, team: str, schedule: str, due: float) -> None:
    _add(store, team, {"schedule_run.failed": {"id": None, "schedule": schedule}}, due)


def drop_unclaimed_events(store: Store, now: float) -> None:
    """Remove the events that no controller has had a receiver for. A controller that has one gives up sooner."""
    for key in store.list(keys.WEBHOOK_EVENTS):
        if int(key.rpartition("/")[2].partition("-")[0]) + 2 * GIVE_UP_SECONDS < now:
            store.delete(key)


def _add(store: Store, team: str, events: dict[str, dict[str, Any]], at: float) -> None:
    """Store the events in OpenAI's form. The same event always gets the same id, by which a receiver knows it again."""
    if not records.exists(store, keys.webhook_subscription(team)):
        return
    for kind, data in events.items():
        event_id = f"evt_{digest_of([team, kind, data, at])}"
        event = {"id": event_id, "object": "event", "created_at": int(at), "type": kind, "data": data}
        store.create(f"{keys.webhook_events(team)}{int(at):012}-{event_id}", [msgspec.json.encode(event)])
