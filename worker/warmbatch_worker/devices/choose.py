"""Opens the device. Call it before torch is imported, which on Gaudi reads the environment once and for all."""

import importlib.util
import logging
import os
import sys
from typing import TYPE_CHECKING

from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.gaudi.environment import set_environment
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_set_to

if TYPE_CHECKING:
    from warmbatch_worker.devices.base import Device


def count_cards(settings: WorkerSettings) -> int:
    """Return how many cards `open_device` would find for this process's ranks. It loads torch, but takes no card."""
    silence_torchao()
    if may_be_gaudi(settings):
        set_environment(settings)
        from warmbatch_worker.devices.gaudi.device import has_card, usable_cards

        if has_card():
            return usable_cards()
    if settings.device not in ("auto", "cuda"):
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def open_device(settings: WorkerSettings, rank: int = 0) -> "Device":
    silence_torchao()
    if settings.ranks > 1:
        os.environ |= {"WORLD_SIZE": str(settings.ranks), "RANK": str(rank), "LOCAL_RANK": str(rank)}
        for library in ("GLOO", "NCCL", "HCCL"):  # The ranks share a machine, and nobody else should reach them.
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    device = _detect(settings, rank)
    from warmbatch_worker.checkpoints.model import silence_transformers

    silence_transformers()
    return device


def silence_torchao() -> None:
    """Neural Compressor brings torchao, which transformers then imports, and which warns of kernels that we lack."""
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)


def may_be_gaudi(settings: WorkerSettings) -> bool:
    """Return whether the device will be Gaudi if there is a card. It loads no library."""
    return settings.device in ("auto", "hpu") and importlib.util.find_spec("habana_frameworks") is not None


def _detect(settings: WorkerSettings, rank: int) -> "Device":
    if may_be_gaudi(settings):
        environment = set_environment(settings)
        from warmbatch_worker.devices.gaudi.device import Hpu, has_card

        if has_card():
            return Hpu(settings, rank, environment)
        if settings.device == "hpu":
            raise Refused("There is no Gaudi card; install its driver and container runtime, and check `hl-smi -L`.")
    if settings.device == "hpu":
        raise Refused(
            f"{option_set_to('device', 'hpu')} needs habana_frameworks; install Intel's Gaudi software, or use its "
            "PyTorch image."
        )

    import torch

    if settings.device == "cuda" or (settings.device == "auto" and torch.cuda.is_available()):
        from warmbatch_worker.devices.cuda import Cuda

        return Cuda(settings, rank)
    # Otherwise Neural Compressor and DeepSpeed move the model to any card that they find.
    os.environ |= {"INC_TARGET_DEVICE": "cpu", "DS_ACCELERATOR": "cpu"}
    from warmbatch_worker.devices.cpu import Cpu

    return Cpu(settings, rank)
