"""The imitated card: a torch device named "hpu", with memory, a meter, and the bridge's ways of running operations.

Nothing in this package exists in Intel's bridge. Only tests and benchmarks import it.
"""

from habana_frameworks.card import registration
from habana_frameworks.card.buffers import memory
from habana_frameworks.card.kernels import kernel
from habana_frameworks.card.meter import Counts, count
from habana_frameworks.card.specification import spec, use

__all__ = ["Counts", "count", "kernel", "memory", "spec", "use"]

registration.register_device()
