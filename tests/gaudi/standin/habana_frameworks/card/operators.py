"""Which of torch's operators the bridge has a kernel for.

The names are those of release 1.19's table of operators, without the ones for training, images and sound. A name
stands for all its overloads and its form in place. Torch splits some other operators into these. The rest fall back to
the CPU.
"""

from pathlib import Path

from habana_frameworks.card.specification import spec

ON_CARD = frozenset(Path(__file__).with_name("operators.txt").read_text().split())
_ONLY_IN_LAZY_MODE = {"index_add"}


def plain_name(name):
    return name if name.endswith("__") else name.removesuffix("_")


def runs_on_card(call):
    if call.operator.namespace != "aten":
        return call.operator.namespace in ("hpu", "c10d")
    name = plain_name(call.name)
    return name in ON_CARD and (spec.lazy or name not in _ONLY_IN_LAZY_MODE)
