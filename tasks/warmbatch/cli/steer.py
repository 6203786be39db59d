"""The commands that change a job: `pause`, `resume`, `cancel` and `delete`."""

from warmbatch.cli import fleet_options as fleet
from warmbatch.cli import options
from warmbatch.cli.terminal import say
from warmbatch.client import Client


def pause(
    job: fleet.JobId, store: fleet.Store = None, broker: fleet.Broker = None, config: options.Config = None
) -> None:
    """Stop a job's shards until it is resumed. Finished rows are kept."""
    Client(store, broker).job(job).pause()
    say(f"Job {job} is paused.")


def resume(
    job: fleet.JobId, store: fleet.Store = None, broker: fleet.Broker = None, config: options.Config = None
) -> None:
    """Let a paused job go on."""
    Client(store, broker).job(job).resume()
    say(f"Job {job} goes on.")


def cancel(
    job: fleet.JobId, store: fleet.Store = None, broker: fleet.Broker = None, config: options.Config = None
) -> None:
    """End a job now. Finished rows are kept, and `retry` runs the rest."""
    handle = Client(store, broker).job(job)
    handle.cancel()
    status = handle.status()
    done = "is" if status.state.startswith("cancel") else "was already"
    say(f"Job {job} {done} {status.state}; {status.rows.succeeded:,} of {status.rows.total:,} rows succeeded.")


def delete(
    job: fleet.JobId,
    *,
    with_retries: fleet.WithRetries = False,
    store: fleet.Store = None,
    broker: fleet.Broker = None,
    config: options.Config = None,
) -> None:
    """Stop a job, and remove its rows and results from the store. An output that was written stays."""
    Client(store, broker).job(job).delete(with_retries=with_retries)
    say(f"Job {job} is deleted.")
