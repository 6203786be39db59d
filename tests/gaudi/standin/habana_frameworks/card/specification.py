"""Which card is imitated."""

import os
from contextlib import contextmanager
from dataclasses import dataclass

from habana_frameworks import environment

# Gaudi 2's limit is the one that optimum-habana's examples print. Gaudi 3's takes the same reserve off its 128 GiB.
_MEMORY = {"STAND-IN": 2**32, "GAUDI2": int(94.62 * 2**30), "GAUDI3": int(126.62 * 2**30)}


@dataclass(slots=True)
class Specification:
    kind: str = os.environ.get("STANDIN_CARD", "STAND-IN")
    count: int = int(os.environ.get("STANDIN_CARDS", "2"))
    # With "cpu" every tensor has values. With "meta" only small ones do, so that models of real sizes can run.
    backing: str = os.environ.get("STANDIN_BACKING", "cpu")
    lazy: bool = environment.get("PT_HPU_LAZY_MODE") == "1"

    @property
    def memory(self):
        return int(os.environ.get("STANDIN_MEMORY", _MEMORY[self.kind]))


spec = Specification()


@contextmanager
def use(**fields):
    """Change these fields of `spec` inside the block."""
    before = {name: getattr(spec, name) for name in fields}
    try:
        for name, value in fields.items():
            setattr(spec, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(spec, name, value)
