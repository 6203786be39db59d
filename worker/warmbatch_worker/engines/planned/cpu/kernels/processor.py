"""The type of processor that kernels are compiled for, and the size of its cache.

Processors that have the same useful instructions are one type, so they can share compiled kernels.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from numba import config
from numba.core import codegen


class ProcessorType(NamedTuple):
    """An instruction set, in LLVM's words."""

    base: str
    features: str


_AVX2 = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma"
_AVX512 = f"{_AVX2},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"
# A processor is of the first type whose features it has.
X86_TYPES = (
    ProcessorType("x86-64-v4", f"{_AVX512},+avx512vnni,+avx512bf16"),
    ProcessorType("x86-64-v4", f"{_AVX512},+avx512vnni"),
    ProcessorType("x86-64-v4", _AVX512),
    ProcessorType("x86-64-v3", f"{_AVX2},+avxvnni"),
    ProcessorType("x86-64-v3", _AVX2),
)

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_USUAL_CACHE_BYTES = 2**20


def type_with(features: set[str]) -> ProcessorType | None:
    """Return None for a processor that is compiled for as it is."""
    return next((each for each in X86_TYPES if features.issuperset(each.features.split(","))), None)


def second_level_bytes(caches: Path = _CACHES) -> int:
    """Return the size of a core's second-level cache, or a usual size where the system does not tell."""
    with suppress(OSError):
        for cache in caches.glob("index*"):
            size = re.fullmatch(r"([1-9]\d*)K\n", (cache / "size").read_text())
            if size and (cache / "level").read_text() == "2\n":
                return int(size[1]) * 1024
    return _USUAL_CACHE_BYTES


def _choose_target() -> set[str]:
    """Have Numba compile for this processor's type, unless the user has named a target. Return the features."""
    if config.CPU_FEATURES is not None:
        return set(config.CPU_FEATURES.split(","))
    features = set(codegen.get_host_cpu_features().split(","))
    if config.CPU_NAME is None and (processor_type := type_with(features)):
        config.CPU_NAME, config.CPU_FEATURES = processor_type
    return features


FEATURES = _choose_target()
HAS_BFLOAT16_PRODUCTS = "+avx512bf16" in FEATURES
HAS_AMX = FEATURES.issuperset({"+amx-bf16", "+amx-int8"})
CACHE_BYTES = second_level_bytes()
TARGET = config.CPU_NAME, config.CPU_FEATURES or sorted(FEATURES)


def is_bfloat16(dtype: str, is_int8: bool) -> bool:
    """Return what the option --dtype comes to on this processor. With int8, it is mainly the type of the cache."""
    return (HAS_BFLOAT16_PRODUCTS or is_int8) if dtype == "auto" else dtype == "bfloat16"
