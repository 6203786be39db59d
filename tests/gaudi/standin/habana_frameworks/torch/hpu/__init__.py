import os
from contextlib import contextmanager
from pathlib import Path

import torch

from habana_frameworks import note
from habana_frameworks.card import memory as _memory
from habana_frameworks.card import spec as _spec
from habana_frameworks.card import stream as _stream
from habana_frameworks.torch.hpu import metrics, random  # noqa: F401
from habana_frameworks.torch.hpu.graphs import wrap_in_hpu_graph  # noqa: F401

_recomputes_attention = True


class Stream:
    """Dynamo looks this class up. The stand-in has only the default stream."""


class Event:
    """Dynamo looks this class up too."""


def _lazy_init():
    """Torch calls this before it first puts a tensor on the card."""


def is_initialized():
    return True


def is_available():
    return "STANDIN_NO_CARD" not in os.environ


def device_count():
    return _spec.count


def current_device():
    return 0


def set_device(device):
    """A process has one card, which is always "hpu:0"."""


def get_device_name(device=None):
    return _spec.kind


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def synchronize():
    _stream.synchronize()
    note("synchronize")


def memory_stats(device=None):
    return {"InUse": _memory.in_use, "MaxInUse": _memory.peak, "Limit": _spec.memory}


def memory_allocated(device=None):
    return _memory.in_use


def max_memory_allocated(device=None):
    return _memory.peak


def reset_peak_memory_stats(device=None):
    _memory.peak = _memory.in_use


def enable_const_section_serialization(path, clear_path, use_compression):
    note("const", path=path, was_empty=not any(Path(path).iterdir()), clear=clear_path, compress=use_compression)
    Path(path, "0").mkdir()


def enable_recompute_sdp(enabled):
    global _recomputes_attention
    _recomputes_attention = enabled


def recompute_sdp_enabled():
    return _recomputes_attention


@contextmanager
def sdp_kernel(enable_recompute=True):
    before = recompute_sdp_enabled()
    enable_recompute_sdp(enable_recompute)
    try:
        yield
    finally:
        enable_recompute_sdp(before)
