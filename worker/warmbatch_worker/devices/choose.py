"""Opens the device. Call it before torch is imported, which on Gaudi reads the environment once and for all."""

import importlib.util
import logging
import os
from typing import TYPE_CHECKING

from warmbatch_worker.devices.hpu_environment import set_environment
from warmbatch_worker.errors import Refused
from warmbatch_worker.settings import WorkerSettings

if TYPE_CHECKING:
    from warmbatch_worker.devices.base import Device


def open_device(settings: WorkerSettings) -> "Device":
    # Neural Compressor brings torchao, which transformers then imports, and which warns of kernels that we do not use.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if settings.device in ("auto", "hpu") and importlib.util.find_spec("habana_frameworks"):
        environment = set_environment(settings)
        from warmbatch_worker.devices.hpu import Hpu, has_card

        if has_card():
            return Hpu(settings, environment)
        if settings.device == "hpu":
            raise Refused("There is no Gaudi card; install its driver and container runtime, and check `hl-smi -L`.")
    if settings.device == "hpu":
        raise Refused("--device hpu needs habana_frameworks; install Intel's Gaudi software, or use its PyTorch image.")

    import torch

    if settings.device == "cuda" or (settings.device == "auto" and torch.cuda.is_available()):
        from warmbatch_worker.devices.cuda import Cuda

        return Cuda(settings.threads)
    from warmbatch_worker.devices.cpu import Cpu

    os.environ["INC_TARGET_DEVICE"] = "cpu"  # Else Neural Compressor moves the model to any card that it finds.
    return Cpu(settings.threads)
