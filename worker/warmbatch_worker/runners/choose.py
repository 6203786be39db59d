"""Makes the model runner for the engine that was chosen."""

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.devices.base import Device
from warmbatch_worker.ranks.group import Ranks
from warmbatch_worker.runners.base import ModelRunner
from warmbatch_worker.runners.encoder import EncoderReplica
from warmbatch_worker.runners.padded import PaddedReplica
from warmbatch_worker.runners.planned import PlannedReplica


def replica_for(plan: ResolvedConfig, device: Device, ranks: Ranks) -> ModelRunner:
    kinds = {"planned": PlannedReplica, "padded": PaddedReplica, "encoder": EncoderReplica}
    return kinds[plan.engine](plan, device, ranks)
