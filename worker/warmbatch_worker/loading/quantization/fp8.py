"""Has Intel Neural Compressor measure a model once, and convert freshly loaded copies to FP8 with the result."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch

from warmbatch_worker.errors import Refused, WarmbatchError, damaged_measurements, first_line

# The worker sets these itself. Neural Compressor matches files to modules by name alone, so a shared place could
# lend it another model's measurements.
_OWN_KEYS = ("mode", "dump_stats_path", "seperate_measure_files", "measure_on_hpu", "recalc_scales")
_KNOWN_KEYS = (
    *("method", "fp8_config", "hp_dtype", "blocklist", "allowlist", "blacklist", "whitelist", "fake_quant", "use_qdq"),
    *("scale_method", "scale_params", "observer", "ignore_modules_wo_measures", "device_for_scales", "scale_format"),
    *("measure_exclude", "row_parallel_linear_allreduce_quantization", "dynamic_quantization"),
)


def full_config(own: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Return the operator's settings laid over ours, for the device that Neural Compressor will use."""
    os.environ.setdefault("LOGLEVEL", "ERROR")
    from neural_compressor.torch.utils.auto_accelerator import auto_detect_accelerator

    if own.get("mode", "QUANTIZE") not in ("MEASURE", "QUANTIZE"):  # It would do nothing, and say nothing.
        raise Refused(f'The mode in QUANT_CONFIG is {own["mode"]!r}; make it "QUANTIZE", in capitals.')
    if unknown := sorted(own.keys() - {*_OWN_KEYS, *_KNOWN_KEYS}):
        raise Refused(f"QUANT_CONFIG has the key {unknown[0]!r}, which Neural Compressor would ignore; remove it.")
    config = {
        "method": "HOOKS",
        "observer": "maxabs",
        "scale_method": "maxabs_hw",
        "hp_dtype": "fp32" if dtype == torch.float32 else "bf16",
        "blocklist": {"names": ["lm_head"]},  # It decides the token, and is a small part of the work.
    }
    if (
        auto_detect_accelerator().name() == "cpu"
    ):  # FP8 is simulated: values are rounded to FP8 and multiplied as before.
        config |= {"use_qdq": True, "scale_method": "maxabs_pow2"}  # type: ignore[dict-item]
    if "blacklist" in own:
        del config["blocklist"]
    return config | {key: value for key, value in own.items() if key not in _OWN_KEYS}


def files_of(folder: Path, rank: int) -> Path:
    """Return how the names of a rank's measurements begin.

    No such prefix begins like another, because Neural Compressor would move the other's files to a backup.
    """
    return folder / (f"rank-{rank}-fp8" if rank else "fp8")


def start_measuring(model: Any, config: dict[str, Any], files: Path, on_device: bool) -> None:
    from neural_compressor.torch.quantization import prepare

    with _explained():
        prepare(model, _config_for("MEASURE", config | {"measure_on_hpu": on_device}, files))


def finish_measuring(model: Any) -> None:
    from neural_compressor.torch.quantization import finalize_calibration

    finalize_calibration(model)


def convert(model: Any, config: dict[str, Any], files: Path) -> None:
    """Convert the model in place. It goes to the device a layer at a time, so the original is never there whole."""
    from neural_compressor.torch import quantization

    _rebuild_measurements(files)
    with _explained():
        quantization.convert(model, _config_for("QUANTIZE", config, files))
    kinds = {type(module).__name__ for module in model.modules()} - {"PatchedUnmeasuredModule"}
    if not any(kind.startswith("Patched") for kind in kinds):
        raise _nothing_to_do()


def _rebuild_measurements(files: Path) -> None:
    """Write the .npz files that Neural Compressor reads, from the JSON that it saved beside them.

    It unpickles them, so one that came from the store would run its writer's code here.
    """
    for path in list(files.parent.glob(f"{files.name}_*.npz")):
        path.unlink()
        try:
            nodes = json.loads(path.with_suffix(".json").read_bytes())["Nodes"]
            measured: Any = {"Nodes": {name: _as_arrays(node) for name, node in nodes.items()}}
        except (AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError) as error:
            raise damaged_measurements(error) from error
        numpy.savez(path, measured)


def _as_arrays(node: dict[str, Any]) -> dict[str, Any]:
    """Return one module's measurements: a list for its inputs and its outputs, and its parameters by name."""
    array = partial(numpy.array, dtype=numpy.float32)
    return {
        part: {name: array(each) for name, each in values.items()} if part == "params" else list(map(array, values))
        for part, values in node.items()
    }


def _config_for(mode: str, config: dict[str, Any], files: Path) -> Any:
    from neural_compressor.torch.quantization import FP8Config

    own = {"mode": mode, "dump_stats_path": str(files), "seperate_measure_files": False, "recalc_scales": True}
    (path := files.with_name(f"{files.name}-{mode.lower()}.json")).write_text(json.dumps(config | own))
    parsed = FP8Config.from_json_file(str(path))
    assert parsed.measure != parsed.quantize
    return parsed


def _nothing_to_do() -> Refused:
    return Refused("Neural Compressor would turn none of this model's layers into FP8; check QUANT_CONFIG's lists.")


@contextmanager
def _explained() -> Iterator[None]:
    logging.getLogger("INC").setLevel(logging.ERROR)
    try:
        yield
    except WarmbatchError:
        raise
    except Exception as error:  # It raises plain exceptions for what is wrong in a configuration.
        if "Cannot get json file" in str(error):
            raise _nothing_to_do() from error
        raise Refused(f"Neural Compressor failed: {first_line(error)}; check QUANT_CONFIG.") from error
