"""Stores the largest queries, keys and values of a calibration, from which an FP8 cache gets its scales."""

from pathlib import Path

import msgspec
import torch
from torch import Tensor

from warmbatch_worker.errors import Refused, damaged_measurements


def file_of(folder: Path, rank: int) -> Path:
    return folder / f"attention-ranges-{rank}.json"


def write_ranges(path: Path, ranges: Tensor) -> None:
    if not ranges.isfinite().all():
        raise Refused("The model's attention met a NaN or an infinity in the calibration; try --dtype float32.")
    path.write_bytes(msgspec.json.encode(ranges.tolist()))


def read_ranges(path: Path, layers: int) -> Tensor:
    """Return `[layers, 3]` on the host."""
    try:
        ranges = torch.tensor(msgspec.json.decode(path.read_bytes(), type=list[tuple[float, float, float]]))
        if len(ranges) != layers or not (ranges.isfinite() & (ranges >= 0)).all():
            raise ValueError(f"{path.name} does not hold three magnitudes for each of {layers} layers")
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise damaged_measurements(error) from error
    return ranges
