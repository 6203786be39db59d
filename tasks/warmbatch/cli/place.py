"""The flags that lead a command to its fleet."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from warmbatch.cli import fleet_options as fleet
from warmbatch.cli.spread import spreading
from warmbatch.client import Client


@dataclass(frozen=True)
class Place:
    store: fleet.Store = None
    broker: fleet.Broker = None
    url: Annotated[
        str | None, Option("--url", metavar="URL", help="`warmbatch serve`, instead of those; with WARMBATCH_API_KEY.")
    ] = None

    def client(self) -> Client:
        return Client(self.store, self.broker, url=self.url)


with_place = spreading("place", Place)
