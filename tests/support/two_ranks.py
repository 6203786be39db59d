"""Loads saved models as one of two ranks. The arguments are `RANK FOLDER ROUTE:NAME...`.

Rank 0 writes each one's logits for a prompt, and its share of the weights, to FOLDER/found.json.
"""

import json
import sys
from pathlib import Path

from warmbatch_worker.checkpoints.source import Models, find_model
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.choose import open_device

PROMPT = [[5, 9, 200, 31, 7]]


def main():
    rank, folder, cases = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
    device = open_device(WorkerSettings(tensor_parallel=2), rank)
    import torch

    from warmbatch_worker.loading.loaders import load_model
    from warmbatch_worker.loading.parallel import deepspeed_shards
    from warmbatch_worker.startup.resolve import resolve_config

    device.meet(folder / "rendezvous")
    found = {}
    whole_loads = []
    load_weights = deepspeed_shards.load_weights
    deepspeed_shards.load_weights = lambda *arguments: whole_loads.append(case) or load_weights(*arguments)
    for case in cases:
        route, name = case.split(":")
        settings = WorkerSettings(dtype="float32", tensor_parallel=2, parallel_strategy=route)
        plan = resolve_config(Models(find_model(str(folder / name))), settings, device)
        model = load_model(plan, plan.models.main, device)
        logits = model(torch.tensor(PROMPT), attention_mask=torch.ones(1, 5, dtype=torch.long)).logits[0, -1].tolist()
        found[case] = logits, sum(weight.numel() for weight in model.parameters()), case in whole_loads
    if rank == 0:
        (folder / "found.json").write_text(json.dumps(found))
    device.wait_for_ranks()
