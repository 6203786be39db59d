"""The options of the HTTP server. Reading them does not load FastAPI."""

import ipaddress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from warmbatch_worker.errors import Refused
from warmbatch_worker.options import Option, option_name, port_number, positive


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model: Annotated[tuple[str, ...], Option("A name that workers serve, and requests may use.", metavar="NAME")]
    more_models: Annotated[tuple[str, ...], Option("Further models.", metavar="[NAME]...", is_argument=True)] = ()
    alias: Annotated[
        tuple[str, ...], Option("Another name for a model, such as gpt-4o-mini=MODEL.", metavar="NAME=MODEL")
    ] = ()
    # WARMBATCH_ADAPTER belongs to workers.
    adapter: Annotated[
        tuple[str, ...], Option("An adapter that the workers of a model have.", metavar="NAME=MODEL", variable=False)
    ] = ()
    port: Annotated[int, Option("The port of the API and the page.", metavar="PORT", check=port_number)] = 8000
    host: Annotated[
        str, Option("Where to listen. Any address but loopback needs WARMBATCH_API_KEY or --teams.", metavar="ADDRESS")
    ] = "127.0.0.1"
    teams: Annotated[
        Path | None, Option("A file of teams, keys and limits. It is read again as it changes.", metavar="FILE")
    ] = None
    max_file_bytes: Annotated[
        int, Option("The most bytes in an upload, or in all the files of a job.", metavar="N", check=positive)
    ] = 8 * 2**30
    max_queued_rows: Annotated[
        int, Option("The most unfinished rows of a team, unless --teams says otherwise.", metavar="N", check=positive)
    ] = 50_000_000
    max_stored_bytes: Annotated[
        int,
        Option(
            "The most bytes in a team's files and ended jobs, unless --teams says otherwise.",
            metavar="N",
            check=positive,
        ),
    ] = 2**40
    max_requests_per_minute: Annotated[
        int,
        Option(
            "The most requests of a team to this server, unless --teams says otherwise.", metavar="N", check=positive
        ),
    ] = 12_000

    @property
    def is_loopback(self) -> bool:
        try:
            return self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    @property
    def adapter_names(self) -> frozenset[str]:
        return frozenset(pair.partition("=")[0] for pair in self.adapter)

    def models_by_name(self) -> dict[str, str]:
        """Return the model that workers serve for each name that requests may use."""
        served = [*self.model, *self.more_models]
        if not all(name.strip() for name in served):
            raise Refused(f"{option_name('model')} is empty; give the name that workers serve.")
        models = {name: name for name in served}
        for option, pairs in (("alias", self.alias), ("adapter", self.adapter)):
            for pair in pairs:
                name, _, model = pair.partition("=")
                if not name or name in models or model not in served:
                    raise Refused(
                        f"Each {option_name(option)} must be NAME=MODEL, with a new name and one of "
                        f"{option_name('model')}; not {name}={model}."
                    )
                models[name] = model
        return models
