"""Offline LLM batches. The public surface is the `warmbatch` command and the names below; all modules are internal."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warmbatch.client.client import (
        Client,
        Job,
        Refused,
        Reject,
        Result,
        Status,
        UnknownJob,
        WaitTimeout,
        WarmbatchError,
        WorkerInfo,
    )
    from warmbatch.notebook.model import Model

__all__ = [
    "Client",
    "Job",
    "Model",
    "Refused",
    "Reject",
    "Result",
    "Status",
    "UnknownJob",
    "WaitTimeout",
    "WarmbatchError",
    "WorkerInfo",
]


def __getattr__(name: str) -> object:
    """Late, so that the program can set up Ctrl-C before any library loads."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("warmbatch.notebook.model" if name == "Model" else "warmbatch.client.client"), name)
