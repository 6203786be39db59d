import os
from pathlib import Path

from habana_frameworks import note
from habana_frameworks.torch.hpu import metrics, random  # noqa: F401
from habana_frameworks.torch.hpu.graphs import compile_recipe, wrap_in_hpu_graph  # noqa: F401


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
