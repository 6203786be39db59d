"""Runs mixtures of experts in the planned engine on the stand-in, and prints what test_experts.py asserts.

It needs a process of its own: one that is not in lazy mode, and whose transformers optimum-habana has not patched.
"""

import json
import sys
from pathlib import Path

import torch
from habana_frameworks import card

from support.models.decoders import save_model, tiny_model
from support.workers import ROWS, request, stock_tokens, tokens, worker_for
from warmbatch_worker.config.settings import GaudiOptions
from warmbatch_worker.devices.gaudi.experts import fuse_experts
from warmbatch_worker.engines.planned.static.mixture import make_mixtures_static
from warmbatch_worker.loading.quantization import fp8


def job(folder, variant, mode):
    rows = [(length, min(limit, 5)) for length, limit in ROWS]
    worker = worker_for(
        save_model(folder / variant, variant=variant),
        device="hpu",
        engine="planned",
        max_num_batched_tokens=16,
        max_model_len=256,
        gaudi=GaudiOptions(hpu_mode=mode),
    )
    with card.count() as counts:
        answers = tokens(worker, [request(*row) for row in rows])
    return {
        "tokens": answers,
        "stock": stock_tokens(tiny_model(variant), rows),
        "compilations": counts.compilations,
        "fallbacks": [*counts.cpu_fallbacks, *counts.eager_fallbacks],
        "is_fused": any("mixture_of_experts" in name for name in counts.operations),
        "graph_breaks": list(torch._dynamo.utils.counters["graph_break"]),
    }


def mixture_alone(rank=0, ranks=1):
    """Return a model's first mixture on the card, in a module that stands for the model."""
    model = tiny_model("mixtral", torch.bfloat16)
    make_mixtures_static(model, rank, ranks)
    alone = torch.nn.Sequential(model.model.layers[0].block_sparse_moe)
    alone.config = model.config
    return alone.to("hpu")


def error(given, expected):
    return float((given.float() - expected.float()).norm() / expected.float().norm())


@torch.no_grad()
def in_fp8(folder, states, **options):
    """Return how far the kernel is from the dense form in FP8, and from the original."""
    folder.mkdir()
    config, files = fp8.full_config(options, torch.bfloat16), fp8.files_of(folder, 0)
    measured, converted = mixture_alone(), mixture_alone()
    fp8.start_measuring(measured, config, files, on_device=True)
    original, _ = measured(states)
    fp8.finish_measuring(measured)
    fp8.convert(converted, config, files)
    dense, _ = converted(states)
    fuse_experts(converted, None)
    fused, _ = converted(states)
    kind = type(converted[0].experts).__name__
    return {"kind": kind, "from_dense": error(fused, dense), "from_original": error(fused, original)}


def split_error(states):
    """Return how far the sum over two ranks' kernels is from the dense form on one."""
    routing = (torch.arange(2 * len(states)).view(-1, 2) * 3 % 4).to("hpu"), states[:, :2].sigmoid()
    parts = [mixture_alone(rank, 2) for rank in range(2)]
    for part in parts:
        fuse_experts(part, None)
    total = sum(part[0].experts(states, *routing) for part in parts)
    return error(total, mixture_alone()[0].experts(states, *routing))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = {"mixtral": job(folder, "mixtral", "compile"), "qwen3-moe": job(folder, "qwen3-moe", "eager")}
    states = torch.randn(32, tiny_model().config.hidden_size, dtype=torch.bfloat16).to("hpu")
    results["split"] = split_error(states)
    results["scalar"] = in_fp8(folder / "scalar", states)
    results["const"] = in_fp8(folder / "const", states, scale_format="const")
    results["partly"] = in_fp8(folder / "partly", states, blocklist={"names": ["down_proj"]})
    print(json.dumps(results))
