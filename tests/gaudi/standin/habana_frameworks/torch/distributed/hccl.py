"""Importing it registers the back end. Here that is gloo, or on meta backing one rank that stands for all."""

import os
from unittest import mock

import torch
from torch import distributed

from habana_frameworks import note
from habana_frameworks.card import spec


def initialize_distributed_hpu(world_size=None, rank=None, local_rank=None):
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "HLS_MODULE_ID" not in os.environ:
        note("hccl", module=os.environ.setdefault("HLS_MODULE_ID", os.environ["LOCAL_RANK"]))


def _create(store, rank, size, timeout):
    if spec.backing == "meta":
        return torch._C._distributed_c10d.FakeProcessGroup._create_internal(rank, size)
    return distributed.ProcessGroupGloo(store, rank, size, timeout)


initialize_distributed_hpu()
distributed.Backend.register_backend("hccl", _create, devices=["hpu"])
# A barrier runs on torch's accelerator. The real bridge makes that the card, through hooks that Python cannot register.
distributed.barrier = mock.patch("torch._C._get_accelerator", lambda: torch.device("hpu", 0))(distributed.barrier)
