"""Importing it registers the back end, which here is gloo."""

import os

from torch import distributed

from habana_frameworks import note


def initialize_distributed_hpu(world_size=None, rank=None, local_rank=None):
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "HLS_MODULE_ID" not in os.environ:
        note("hccl", module=os.environ.setdefault("HLS_MODULE_ID", os.environ["LOCAL_RANK"]))


initialize_distributed_hpu()
distributed.Backend.register_backend("hccl", distributed.ProcessGroupGloo, devices=["cpu"])
