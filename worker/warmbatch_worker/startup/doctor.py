"""What `doctor` can learn of a would-be worker without reading a weight."""

from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.choose import open_device
from warmbatch_worker.loading.source import Models
from warmbatch_worker.scratch import fresh_folder
from warmbatch_worker.startup.vllm import check_installed

_GIB = 2**30


class Examination:
    """It goes the start-up's own way, and so raises what that would."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings, self._device = settings, open_device(settings)
        fresh_folder(settings.scratch_dir)
        self.device_name = self._device.name

    def device(self) -> str:
        memory = self._device.memory()
        return f"{self._device.description}; {memory.free / _GIB:,.1f} of {memory.total / _GIB:,.1f} GiB free."

    def model(self, models: Models) -> str:
        from warmbatch_worker.checkpoints.model import load_tokenizer
        from warmbatch_worker.loading.adapters import tokenizer_source
        from warmbatch_worker.startup.resolve import make_plan, outline

        if self._settings.engine == "vllm":
            check_installed()
            outline(models, self._settings, self._device.name)
            return f"vLLM is installed; only starting it shows whether it runs {models.main.name}."
        plan = make_plan(models, self._settings, self._device)
        load_tokenizer(tokenizer_source(models))
        left = self._device.memory().free - plan.weight_bytes
        form = f"{plan.dtype}{' and FP8' * bool(plan.settings.fp8)}{', 4-bit' * plan.is_four_bit}"
        return (
            f"{models.main.name} needs about {plan.weight_bytes / _GIB:,.1f} GiB{' on each rank' * (plan.ranks > 1)} "
            f"({form}, {plan.engine} engine), which leaves {left / _GIB:,.1f} GiB for the KV cache and the batches."
        )
