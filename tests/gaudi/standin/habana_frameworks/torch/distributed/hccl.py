"""Importing it registers the back end, which here is gloo."""

import os

from torch import distributed

from habana_frameworks import note

note("hccl", module=os.environ.setdefault("HLS_MODULE_ID", os.environ["LOCAL_RANK"]))
distributed.Backend.register_backend("hccl", distributed.ProcessGroupGloo, devices=["cpu"])
