"""The commands that change a job: `pause`, `resume`, `cancel` and `delete`."""

from warmbatch.cli.flags import fleet_options as fleet
from warmbatch.cli.flags import options
from warmbatch.cli.flags.connection import ConnectionFlags, with_place
from warmbatch.cli.output.terminal import print_message


@with_place
def pause(job: fleet.JobId, *, place: ConnectionFlags, config: options.Config = None) -> None:
    """Stop a job's shards until it is resumed. Finished rows are kept."""
    place.client().job(job).pause()
    print_message(f"Job {job} is paused.")


@with_place
def resume(job: fleet.JobId, *, place: ConnectionFlags, config: options.Config = None) -> None:
    """Let a paused job go on."""
    place.client().job(job).resume()
    print_message(f"Job {job} goes on.")


@with_place
def cancel(job: fleet.JobId, *, place: ConnectionFlags, config: options.Config = None) -> None:
    """End a job now. Finished rows are kept, and `retry` runs the rest."""
    handle = place.client().job(job)
    handle.cancel()
    status = handle.status()
    done = "is" if status.state.startswith("cancel") else "was already"
    print_message(
        f"Job {job} {done} {status.state}; {status.rows.succeeded:,} of {status.rows.total:,} rows succeeded."
    )


@with_place
def delete(
    job: fleet.JobId,
    *,
    with_retries: fleet.WithRetries = False,
    place: ConnectionFlags,
    config: options.Config = None,
) -> None:
    """Stop a job, and remove its rows and results from the store. An output that was written stays."""
    place.client().job(job).delete(with_retries=with_retries)
    print_message(f"Job {job} is deleted.")
