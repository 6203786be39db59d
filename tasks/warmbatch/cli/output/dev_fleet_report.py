"""Tells the user of `warmbatch up` how to reach the fleet."""

import shlex
import sys
from pathlib import Path

from warmbatch.cli.output.terminal import print_message
from warmbatch.local.dev_fleet import DevFleet


def show_how_to_use(fleet: DevFleet, model: str) -> None:
    print_message("The fleet is starting; Ctrl-C ends it. In another terminal:")
    print_message(f"    . {shlex.quote(str(fleet.env_file))}")
    print_message(f"    {shlex.quote(_program())} submit batch.jsonl --model {shlex.quote(model)} --wait -o out.jsonl")
    url = fleet.api_url
    if key := fleet.generated_key:
        print_message(f"Watch it at {url}/#key={key}")
        print_message(f"OpenAI's client takes {url}/v1, and the key in WARMBATCH_API_KEY={key}")
    else:
        print_message(f"Watch it at {url}/, or give OpenAI's client {url}/v1, with your WARMBATCH_API_KEY.")


def _program() -> str:
    installed = Path(sys.executable).with_name("warmbatch")
    return str(installed) if installed.exists() else "warmbatch"
