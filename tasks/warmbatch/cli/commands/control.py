"""The commands that change a job: `pause`, `resume`, `cancel` and `delete`."""

from typing import Annotated

from warmbatch.cli.flags.common import ClientFlags, JobId
from warmbatch.cli.output.terminal import print_message
from warmbatch_worker.options import Option


def pause(job: JobId, *, fleet: ClientFlags) -> None:
    """Stop a job's shards until it is resumed. Finished rows are kept."""
    fleet.client().job(job).pause()
    print_message(f"Job {job} is paused.")


def resume(job: JobId, *, fleet: ClientFlags) -> None:
    """Let a paused job go on."""
    fleet.client().job(job).resume()
    print_message(f"Job {job} is resumed.")


def cancel(job: JobId, *, fleet: ClientFlags) -> None:
    """End a job now. Finished rows are kept, and `retry` runs the rest."""
    handle = fleet.client().job(job)
    handle.cancel()
    status = handle.status()
    verb = "is" if status.state in ("cancelling", "cancelled") else "was already"
    print_message(
        f"Job {job} {verb} {status.state}; {status.rows.succeeded:,} of {status.rows.total:,} rows succeeded."
    )


def delete(
    job: JobId,
    *,
    with_retries: Annotated[bool, Option("Also delete the jobs that retried it.")] = False,
    fleet: ClientFlags,
) -> None:
    """Stop a job, and remove its rows and results from the store. An output that was written stays."""
    fleet.client().job(job).delete(with_retries=with_retries)
    print_message(f"Job {job} is deleted.")
