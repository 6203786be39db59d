"""The flags that several commands share, and that only the command line has."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from warmbatch.cli.flags.generator import Without
from warmbatch.cli.output.logs import LogFormat
from warmbatch.client.backend import ClientBackend, open_backend
from warmbatch.client.client import Client
from warmbatch.fleet.connection import Connection
from warmbatch.jobs.options import InputOptions
from warmbatch.storage.store.directory import DEFAULT_STORE
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import Option

_MAX_SECONDS = 1e9
_MAX_ROUNDS = 9


def seconds_from(minimum: float, help: str) -> Option:
    """Declare a number of seconds with a lower limit."""

    def check(value: float) -> None:
        if not minimum <= value < _MAX_SECONDS:
            raise ValueError(f"give seconds from {minimum} up")

    return Option(help, metavar="SECONDS", check=check)


def _check_rounds(value: int) -> None:
    if not 1 <= value <= _MAX_ROUNDS:
        raise ValueError(f"give a number from 1 to {_MAX_ROUNDS}")


JobId = Annotated[str, Option("The id that `submit` printed.", metavar="JOB", is_argument=True)]
RecipePath = Annotated[str, Option("The recipe, in YAML.", metavar="FILE", is_argument=True)]
Json = Annotated[bool, Option("Print JSON.")]
Stats = Annotated[str | None, Option("Also write the statistics there, as JSON.", metavar="FILE")]
Wait = Annotated[bool, Option("Wait for the end, and exit as `wait` does.")]
Timeout = Annotated[float | None, seconds_from(0, "Stop waiting after this long, with status 1. The work goes on.")]
Logs = Annotated[LogFormat, Option("With json, the log has one object on each line.")]
ModelName = Annotated[str, Option("A hub id, a folder, or an s3:// address that `stage` filled.", metavar="NAME")]
Rounds = Annotated[
    int, Option("Let the engines take turns this often, and go by the median.", metavar="N", check=_check_rounds)
]
SampleOptions = Annotated[InputOptions, Without("adapters", "formula_guard", "reuse", "token_budget")]
LocalStore = Annotated[
    str | None, Option("Where jobs are kept. The default is .warmbatch/ beside the output.", metavar="PLACE")
]


@dataclass(frozen=True)
class InputFlags:
    """The two ways to name a job's input."""

    input: Annotated[
        str | None,
        Option("An OpenAI Batch file; or a table, as a file or a folder.", metavar="INPUT", is_argument=True),
    ] = None
    input_file: Annotated[str | None, Option("The same as INPUT.", metavar="FILE", flags=("-i", "--input-file"))] = None

    @property
    def is_given(self) -> bool:
        return self.input is not None or self.input_file is not None

    def address(self) -> str:
        address = self.input or self.input_file
        if address is None or (self.input and self.input_file):
            raise Refused("Name the input once, after the command or with -i.")
        return address


@dataclass
class StoreFlags:
    """For a command that needs only the fleet's store."""

    store: Annotated[str | None, Option("Where jobs are kept: a directory or s3://bucket/prefix.", metavar="PLACE")] = (
        None
    )

    def connection(self) -> Connection:
        return Connection(self.store, None)


@dataclass
class FleetFlags(StoreFlags):
    """For a command that needs the store and Redis."""

    broker: Annotated[
        str | None, Option("The address of Redis: redis://, rediss:// or sentinel://.", metavar="URL")
    ] = None

    def connection(self) -> Connection:
        return Connection(self.store, self.broker)

    def require_both(self) -> tuple[str, str]:
        """Return the addresses of the store and the broker."""
        if not self.store or not self.broker:
            raise Refused(
                "Give --store and --broker, or set WARMBATCH_STORE and WARMBATCH_BROKER; `warmbatch up` makes both."
            )
        return self.store, self.broker


@dataclass
class ClientFlags(FleetFlags):
    """For a command that also works through the HTTP API."""

    url: Annotated[
        str | None,
        Option(
            "The address of `warmbatch serve`, instead of --store and --broker. It needs WARMBATCH_API_KEY.",
            metavar="URL",
        ),
    ] = None

    def __post_init__(self) -> None:
        """Let a flag for one way to the fleet win over the variables for the other."""
        has_direct_flag = _is_from_flag("STORE", self.store) or _is_from_flag("BROKER", self.broker)
        has_url_flag = _is_from_flag("URL", self.url)
        if has_url_flag and not has_direct_flag:
            self.store = None
            self.broker = None
        elif has_direct_flag and not has_url_flag:
            self.url = None

    def client(self) -> Client:
        return Client(self.store, self.broker, url=self.url)

    def reading_client(self) -> Client:
        """Return a client that, if it was given no place, reads the store which `run` has left in this folder."""
        has_no_place = not (self.store or self.broker or self.url)
        return Client(DEFAULT_STORE) if has_no_place and Path(DEFAULT_STORE).is_dir() else self.client()

    def backend(self) -> ClientBackend:
        """Return what the client calls. It takes options that have been checked already."""
        return open_backend(self.store, self.broker, url=self.url)


def _is_from_flag(name: str, value: str | None) -> bool:
    return bool(value) and value != os.environ.get(f"WARMBATCH_{name}")
