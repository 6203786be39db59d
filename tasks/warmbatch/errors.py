"""The errors of jobs and the fleet, beside those in `warmbatch_worker.errors`."""

from warmbatch_worker.errors import Refused, WarmbatchError


class UnknownJob(Refused):
    """The store has no such job, or no longer."""


class WaitTimeout(WarmbatchError):
    """The job is still going."""


class BrokerError(WarmbatchError):
    """Redis did not answer, or said no. It holds nothing that cannot be rebuilt."""
