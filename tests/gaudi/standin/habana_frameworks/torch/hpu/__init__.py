import functools
import hashlib
import os
from pathlib import Path

import torch

from habana_frameworks import environment, note
from habana_frameworks.torch.hpu import metrics, random  # noqa: F401


def is_available():
    return "STANDIN_NO_CARD" not in os.environ


def device_count():
    return 2


def get_device_name(device=None):
    return "STAND-IN"


def synchronize():
    note("synchronize")


def memory_stats(device=None):
    return {"InUse": 1000, "MaxInUse": 2000, "Limit": int(os.environ.get("STANDIN_MEMORY", 2**32))}


def enable_const_section_serialization(path, clear_path, use_compression):
    note("const", path=path, was_empty=not any(Path(path).iterdir()), clear=clear_path, compress=use_compression)
    Path(path, "0").mkdir()


def compile_recipe(graph):
    """A graph whose recipe is on disk is not compiled again."""
    recipe = Path(
        environment["PT_HPU_RECIPE_CACHE_CONFIG"].split(",")[0], hashlib.sha1(repr(graph).encode()).hexdigest()
    )
    note("graph", compiled=not recipe.exists())
    metrics.compilations.total += not recipe.exists()
    recipe.write_text("A recipe.")


def _signature(value):
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), str(value.dtype)
    if isinstance(value, dict):
        return tuple((name, _signature(each)) for name, each in sorted(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return value if isinstance(value, int | float | str | None) else type(value).__name__


def wrap_in_hpu_graph(module, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
    assert environment["PT_HPU_LAZY_MODE"] == "1", "The bridge has this function only in lazy mode."
    note("wrap_in_hpu_graph")
    forward, graphs = module.forward, set()

    @functools.wraps(forward)
    def replay(*arguments, bypass_hpu_graphs=False, **keywords):
        if (signature := _signature([arguments, keywords])) not in graphs:
            graphs.add(signature)
            compile_recipe(signature)
        return forward(*arguments, **keywords)

    module.forward, module.clear_cache = replay, graphs.clear
    module.clear_inputs = lambda: note("clear_inputs")
    return module
