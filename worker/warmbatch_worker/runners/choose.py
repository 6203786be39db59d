"""Makes the model runner for the engine that was chosen."""

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.devices.base import Device
from warmbatch_worker.ranks.group import Ranks
from warmbatch_worker.runners.base import ModelRunner
from warmbatch_worker.runners.encoder import EncoderModelRunner
from warmbatch_worker.runners.padded import PaddedModelRunner
from warmbatch_worker.runners.planned import PlannedModelRunner


def model_runner_for(resolved: ResolvedConfig, device: Device, ranks: Ranks) -> ModelRunner:
    kinds: dict[str, type[ModelRunner]] = {
        "planned": PlannedModelRunner,
        "padded": PaddedModelRunner,
        "encoder": EncoderModelRunner,
    }
    return kinds[resolved.engine](resolved, device, ranks)
