"""Sets the variables that Gaudi's bridge reads when torch is imported. The operator's own values stand."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from warmbatch_worker.config.settings import HpuMode, WorkerSettings
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name, option_set_to
from warmbatch_worker.scratch import fresh_folder

_RECIPE_MEGABYTES = 8192
_NO_TENSOR_CACHE = "PT_HPUGRAPH_DISABLE_TENSOR_CACHE"


class HpuEnvironment(NamedTuple):
    mode: str  # An `HpuMode` other than auto.
    recipes: Path | None  # The folder of the graph compiler's cache, whose entries Intel calls recipes.


def set_environment(settings: WorkerSettings) -> HpuEnvironment:
    gaudi = settings.gaudi
    mode = hpu_mode(settings)
    variables = {
        "PT_HPU_LAZY_MODE": "1" if mode in ("graphs", "lazy") else "0",
        # Weight sharing inflates a quantized model. Releases differ in the variable that turns it off.
        "PT_HPU_WEIGHT_SHARING": "0",
        "EXPERIMENTAL_WEIGHT_SHARING": "FALSE",
        # Graphs over several ranks need it, and an embedding model's ranks are counted only once the bridge is loaded.
        "PT_HPU_ENABLE_LAZY_COLLECTIVES": "true",
    }
    if settings.tensor_parallel > 1:  # DeepSpeed sets these too, but only after the bridge has been loaded.
        variables |= {"PT_HPU_LAZY_ACC_PAR_MODE": "0", "PT_HPU_ENABLE_REFINE_DYNAMIC_SHAPES": "0"}
    if mode == "compile" and settings.engine == "planned":  # As in vllm-gaudi: layers share recipes, made in parallel.
        variables |= {"RUNTIME_SCALE_PATCHING": "1", "FUSER_ENABLE_MULTI_THREADED_INVOCATIONS": "1"}
    if settings.parallel_strategy == "native":
        variables["PT_ENABLE_INT64_SUPPORT"] = "1"
    if mode == "graphs" and gaudi.pads_cache_after_prompt:
        # With its tensor cache, a graph would write each token's keys into its own copy of the KV cache, and lose them.
        if os.environ.get(_NO_TENSOR_CACHE, "1") != "1":
            raise Refused(
                f"{option_name('bucket_internal')} needs {_NO_TENSOR_CACHE}=1; "
                f"unset that variable, or add {option_name('reuse_cache')}."
            )
        variables[_NO_TENSOR_CACHE] = "1"
    if "PT_HPU_RECIPE_CACHE_CONFIG" not in os.environ:
        variables["PT_HPU_RECIPE_CACHE_CONFIG"] = f"{fresh_folder(settings.scratch_dir)},false,{_RECIPE_MEGABYTES}"
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    if _number("RANK") > 0 and not gaudi.verbose_workers:
        logging.disable(logging.INFO)
    recipes = os.environ["PT_HPU_RECIPE_CACHE_CONFIG"].partition(",")[0]
    return HpuEnvironment(mode, Path(recipes) if recipes else None)


def hpu_mode(settings: WorkerSettings) -> HpuMode:
    """Return the mode that a worker runs in. Its engine must have been chosen, since the default depends on it."""
    mode = _requested_or_default(settings)
    if (limit := settings.gaudi.limit_hpu_graphs) is not None and mode != "graphs":
        given = option_name("limit_hpu_graphs", limit)
        raise Refused(f"{given} is for {option_set_to('hpu_mode', 'graphs')}, and the mode is {mode}; leave it out.")
    return mode


def _requested_or_default(settings: WorkerSettings) -> HpuMode:
    requested = settings.gaudi.hpu_mode
    lazy = os.environ.get("PT_HPU_LAZY_MODE")
    if settings.streams_weights and requested in ("graphs", "compile"):
        raise Refused(
            f"A graph cannot read weights from disk; leave out {option_set_to('hpu_mode', requested)} or "
            f"{option_name('disk_offload')}."
        )
    if settings.streams_weights and requested == "auto":
        return "eager" if lazy in (None, "0") else "lazy"
    if requested == "auto":
        # Compiling is what Intel still develops; optimum-habana was tuned for graphs.
        return "compile" if lazy == "0" or (lazy is None and settings.engine == "planned") else "graphs"
    if lazy is not None and (lazy != "0") != (requested in ("graphs", "lazy")):
        raise Refused(
            f"{option_set_to('hpu_mode', requested)} contradicts PT_HPU_LAZY_MODE={lazy}; unset that variable."
        )
    return requested


def _number(variable: str) -> int:
    if not (text := os.environ.get(variable) or "0").isdecimal():
        raise Refused(f"{variable} must be a whole number, not {text!r}; correct it or unset it.")
    return int(text)
