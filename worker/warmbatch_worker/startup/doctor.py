"""What `doctor` can learn about a worker without reading a weight."""

from typing import TYPE_CHECKING

from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.engine_choice import with_gaudi_default
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.choose import count_cards, open_device
from warmbatch_worker.scratch import fresh_folder
from warmbatch_worker.startup.copies import count_devices, on_every_card, place_copies
from warmbatch_worker.startup.vllm import check_installed

if TYPE_CHECKING:
    from warmbatch_worker.devices.base import Device

_GIB = 2**30


class WorkerChecks:
    """Takes the start-up's own first steps, and so raises what it would. Each check returns what it found."""

    def __init__(self, settings: WorkerSettings, models: Models | None) -> None:
        self._settings = settings
        self._models = models
        self._device: Device | None = None
        self._cards = 0

    def check_device(self) -> str:
        settings = with_gaudi_default(self._settings, self._models) if self._models else self._settings
        self._cards = count_cards(settings)
        if settings.separate_copies > 1:
            place_copies(settings, count_devices(settings))
        device = self._device = open_device(settings)
        fresh_folder(self._settings.scratch_dir)
        memory = device.memory()
        return f"{device.name}: {device.description}; {memory.free / _GIB:,.1f} of {memory.total / _GIB:,.1f} GiB free."

    def check_model(self) -> str:
        """Check that the model can run on the device that `check_device` has opened, and that it fits."""
        from warmbatch_worker.checkpoints.model import load_tokenizer
        from warmbatch_worker.loading.adapters import tokenizer_source
        from warmbatch_worker.startup.batch_size import BatchSizer
        from warmbatch_worker.startup.resolve import resolve_config, resolve_without_device

        models = self._models
        assert models is not None
        assert self._device is not None
        if self._settings.engine == "vllm":
            check_installed()
            resolve_without_device(models, self._settings, self._device.name)
            return f"vLLM is installed; only starting it shows whether it runs {models.main.name}."
        resolved = resolve_config(models, on_every_card(models, self._settings, self._cards), self._device)
        load_tokenizer(tokenizer_source(models))

        size = f"{resolved.weight_bytes / _GIB:,.1f} GiB"
        if resolved.ranks > 1:
            size += f" on each of {resolved.ranks} ranks"
        form = resolved.dtype
        if resolved.settings.fp8:
            form += " and FP8"
        if resolved.settings.int8:
            form += " and int8"
        if resolved.is_four_bit:
            form += ", 4-bit"
        if resolved.is_expanded:
            form += f", expanded from {resolved.quantization}"
        elif resolved.quantization:
            form += f" and the checkpoint's {'FP8' if resolved.keeps_fp8 else 'int8'}"
        left = self._device.memory().free - resolved.weight_bytes
        finding = (
            f"{models.main.name} needs about {size} ({form}, {resolved.engine} engine), which leaves "
            f"{left / _GIB:,.1f} GiB for the KV cache and the batches."
        )
        if resolved.embedding:
            return finding
        if (copies := resolved.settings.separate_copies) > 1:
            finding += f" That is for each of the {copies} copies that `run` starts."
        batches = BatchSizer.on(self._device, resolved).examples()
        return f"{finding} A batch holds about {', or '.join(map(str, batches))}."
