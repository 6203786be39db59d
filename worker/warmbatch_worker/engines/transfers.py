"""Copies between the host and a device that do not make the host wait."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return a tensor on the host that the device can fetch by itself. CUDA can do that only from pinned memory."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], like: Tensor) -> Tensor:
    return staged(array, like.device).to(like.device, non_blocking=True)


class Download:
    """A tensor on its way to the host. On CUDA, `wait` does not wait for work that was queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._arrival = None
        if tensor.is_cuda:
            self._tensor = tensor.to("cpu", non_blocking=True)  # Torch takes pinned memory for it.
            self._arrival = torch.cuda.current_stream().record_event()

    def wait(self) -> NDArray[Any]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._tensor.cpu().numpy()
