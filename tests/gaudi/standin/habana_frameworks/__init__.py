"""A stand-in for Gaudi's bridge, with its signatures. `card` imitates the card, and some calls are noted in `calls`.

$STANDIN_LOG names a file that gets them too, and $STANDIN_NO_CARD takes the card away. `card.specification` has the
variables that choose a card.
"""

import json
import os

calls = []
environment = {}


def note(call, **details):
    calls.append({"call": call, **details})
    if path := os.environ.get("STANDIN_LOG"):
        with open(path, "a") as log:  # noqa: PTH123
            log.write(json.dumps(calls[-1]) + "\n")


def on_torch_import():
    """Torch calls this, and it is the real bridge's only look at the environment."""
    environment.update({name: value for name, value in os.environ.items() if name.startswith(("PT_", "EXPERIMENTAL_"))})
    note("import torch", environment=environment, module=os.environ.get("HLS_MODULE_ID"))
