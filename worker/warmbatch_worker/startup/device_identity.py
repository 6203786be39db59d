"""Finds out which kind of device a worker would get, before it is started."""

import sys
from typing import TYPE_CHECKING, NamedTuple

from warmbatch_worker.checkpoints.source import ModelSource
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.choose import may_be_gaudi, open_device

if TYPE_CHECKING:
    from warmbatch_worker.devices.base import Device


class DeviceIdentity(NamedTuple):
    name: str  # As in --device.
    kind: str  # Such as GAUDI2.
    dtype: str  # What the model is computed in there.


def identify_device(model: ModelSource, settings: WorkerSettings) -> DeviceIdentity:
    """Open the device and describe it. That imports torch, and on Gaudi it takes a card until the process ends."""
    device = _open_without_model(settings)
    from warmbatch_worker.checkpoints.model import checkpoint_dtype, read_hf_config

    dtype = device.choose_dtype(settings.dtype, checkpoint_dtype(read_hf_config(model)))
    return DeviceIdentity(device.name, device.kind, str(dtype).removeprefix("torch."))


def device_name(settings: WorkerSettings) -> str:
    """Open the device as `identify_device` does, and return only its name, which needs no model."""
    return _open_without_model(settings).name


def has_mode_to_set(settings: WorkerSettings) -> bool:
    """Return whether Gaudi's bridge has yet to read its mode in this process, which `identify_device` would decide."""
    return may_be_gaudi(settings) and "torch" not in sys.modules


def likely_device(settings: WorkerSettings) -> str:
    """Return a device's name without opening any. It takes CUDA for a CPU, since their engines have the same modes."""
    if settings.device != "auto":
        return settings.device
    return "hpu" if may_be_gaudi(settings) else "cpu"


def _open_without_model(settings: WorkerSettings) -> "Device":
    # The planned engine's mode is the one that every build of torch has.
    bare = WorkerSettings(
        device=settings.device, engine="planned", threads=settings.threads, scratch_dir=settings.scratch_dir
    )
    return open_device(bare)
