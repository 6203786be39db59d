"""The two ways to FP8, behind one interface: torch's scaled product on CUDA, and Neural Compressor elsewhere."""

from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any, Protocol

import torch

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.devices.base import Device
from warmbatch_worker.loading.quantization import fp8, scaled_fp8


class Fp8Method(Protocol):
    """Each rank has one. `folder` holds the measurements of all ranks."""

    @property
    def identity(self) -> object:
        """What stored measurements must have been made with."""

    def start_measuring(self, model: Any, folder: Path) -> None: ...

    def finish_measuring(self, model: Any, folder: Path) -> None: ...

    def convert(self, model: Any, folder: Path) -> None: ...


def fp8_method(resolved: ResolvedConfig, device: Device) -> Fp8Method:
    return _ScaledProduct(device) if resolved.device == "cuda" else _NeuralCompressor(resolved, device.rank)


class _ScaledProduct:
    identity: object = "scaled product 1"

    def __init__(self, device: Device) -> None:
        self._device = device
        self._file_name = f"rank-{device.rank}-inputs.json"

    def start_measuring(self, model: Any, folder: Path) -> None:
        self._meter = scaled_fp8.InputMeter(model)

    def finish_measuring(self, model: Any, folder: Path) -> None:
        self._meter.save(folder / self._file_name)

    def convert(self, model: Any, folder: Path) -> None:
        scaled_fp8.convert(model, folder / self._file_name, self._device.place)


class _NeuralCompressor:
    def __init__(self, resolved: ResolvedConfig, rank: int) -> None:
        assert resolved.settings.fp8
        self._resolved = resolved
        self._rank = rank
        self._config = fp8.full_config(resolved.settings.fp8.config, getattr(torch, resolved.dtype))
        self.identity: object = [self._config, version(packages_distributions()["neural_compressor"][0])]

    def start_measuring(self, model: Any, folder: Path) -> None:
        fp8.start_measuring(model, self._config, fp8.files_of(folder, self._rank), self._resolved.original_fits)

    def finish_measuring(self, model: Any, folder: Path) -> None:
        fp8.finish_measuring(model)

    def convert(self, model: Any, folder: Path) -> None:
        config = self._config
        if (self._resolved.device, self._resolved.engine) == ("hpu", "planned"):
            # Scales that are numbers would be compiled into each layer, and the layers could not share a graph.
            config = {"scale_format": "const"} | config
        fp8.convert(model, config, fp8.files_of(folder, self._rank))
