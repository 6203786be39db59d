"""The flags that lead a command to its fleet."""

import os
from dataclasses import dataclass
from typing import Annotated

from typer import Option

from warmbatch.cli.flags import fleet_options as fleet
from warmbatch.cli.flags.groups import spreading
from warmbatch.client.client import Client


@dataclass
class ConnectionFlags:
    store: fleet.Store = None
    broker: fleet.Broker = None
    url: Annotated[
        str | None, Option("--url", metavar="URL", help="`warmbatch serve`, instead of those; with WARMBATCH_API_KEY.")
    ] = None

    def __post_init__(self) -> None:
        """A flag for one way wins over the variables for the other."""
        given = {
            name for name, value in vars(self).items() if value and value != os.environ.get(f"WARMBATCH_{name.upper()}")
        }
        if given == {"url"}:
            self.store = self.broker = None
        elif given and "url" not in given:
            self.url = None

    def client(self) -> Client:
        return Client(self.store, self.broker, url=self.url)


with_place = spreading("place", ConnectionFlags)
