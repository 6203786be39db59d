"""Runs the planned engine on the stand-in, and prints what test_planned.py asserts.

It needs a process of its own: one that is not in lazy mode, and whose transformers optimum-habana has not patched.
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from habana_frameworks import card

from support import images
from support.models.decoders import save_model, tiny_model
from support.models.quantized import MIXTURE_SIZES, quantized, row_difference, save_compressed
from support.models.vision import save_vision_model, stock_answer
from support.workers import ROWS, choices, request, stock_tokens, tokens, worker_for
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import Fp8Settings, GaudiOptions, LoadingOptions
from warmbatch_worker.errors import Refused
from warmbatch_worker.startup.self_check import SelfChecker

EAGER = {"gaudi": GaudiOptions(hpu_mode="eager")}
PROMPTS = tuple(request(length, 1) for length in range(3, 11))


def start(folder, **settings):
    return worker_for(folder, device="hpu", engine="planned", max_num_batched_tokens=16, **settings)


def job(folder, variant, **settings):
    """Two samples of each row share its prompt's blocks."""
    rows = [(length, min(limit, 9)) for length, limit in [*ROWS, (125, 9)]]
    worker = start(save_model(folder / variant, variant=variant), **settings)
    with card.count() as counts:
        answers = tokens(worker, [request(length, limit, n=2) for length, limit in rows])
    return {
        "tokens": answers,
        "stock": [answer for answer in stock_tokens(tiny_model(variant), rows) for _ in range(2)],
        "compilations": counts.compilations,
        "copied_inputs": counts.copied_inputs,
        "fallbacks": [*counts.cpu_fallbacks, *counts.eager_fallbacks],
        "operations": list(counts.operations),
        "traces": torch._dynamo.utils.counters["stats"]["unique_graphs"],
    }


def image_job(folder):
    """The second time, the images are new and their sizes are not."""
    model = save_vision_model(folder, "qwen2_vl")
    worker = start(folder, max_model_len=128)
    images.scored_answers(worker, [[images.CAT, "What?"]])
    rows = [[images.DOG, "What?"], ["The sky is"]]
    with card.count() as counts:
        answers = images.scored_answers(worker, rows)
    return {
        "tokens": [answer for answer, _ in answers],
        "stock": [stock_answer(model, folder, parts, 5)[0] for parts in rows],
        "compilations": counts.compilations,
    }


def with_large_values(folder):
    """Save the tiny Llama with values far beyond FP8's range. It computes the same as before."""
    model = tiny_model()
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight *= 1024
        layer.self_attn.o_proj.weight /= 1024
    model.save_pretrained(save_model(folder))
    return folder


def fp8_worker(folder, store, **settings):
    """Only the MLP is converted, so that the large values test the cache alone."""
    config = {"blocklist": {"names": ["lm_head", "self_attn"]}}
    try:
        worker = start(
            folder, store=store, fp8=Fp8Settings(config=config, prompts=PROMPTS, min_agreement=0.55), **settings
        )
    except Refused as error:
        return {"refusal": str(error)}
    return {
        "variant": worker.profile.variant,
        "agreement": worker.profile.agreement,
        "block_bytes": worker.engine.backend.block_bytes,
    }


def fp8_workers(folder):
    model = with_large_values(folder / "large")
    found = {"calibrated": fp8_worker(model, folder / "store", **EAGER)}
    with patch.object(ResolvedConfig, "calibrates_cache", False):  # It stores measurements of the weights alone.
        found["earlier"] = fp8_worker(model, folder / "earlier", **EAGER)
    found["resumed"] = fp8_worker(model, folder / "earlier", **EAGER)
    found["unscaled"] = fp8_worker(model, folder / "earlier", kv_cache_dtype="fp8", **EAGER)
    return found


def mixture_in_fp8(folder):
    """No engine is named."""
    fp8 = Fp8Settings(prompts=PROMPTS, min_agreement=0.3)
    model = save_model(folder / "mixture", variant="qwen3-moe")
    worker = worker_for(model, device="hpu", dtype="auto", max_num_batched_tokens=16, fp8=fp8, **EAGER)
    return {"engine": worker.profile.engine, "agreement": worker.profile.agreement}


def fp8_checkpoint(folder, scheme, variant="llama", **settings):
    """No engine is named. The library's model also rounds the inputs of experts, in transformers 4.55."""

    def original():
        return tiny_model(variant, num_hidden_layers=1, **MIXTURE_SIZES)

    saved = save_compressed(folder / f"{variant}-{scheme}", scheme, model=original())
    with card.use(kind="GAUDI2"):
        worker = worker_for(saved, device="hpu", max_num_batched_tokens=16, kv_cache_memory_bytes=2**20, **settings)
        with card.count() as counts:
            ((choice,),) = choices(worker, [request(7, 3, logprobs=0)])
    weights = [each.cpu() for each in worker.engine.backend._model._model.parameters() if each.element_size() == 1]
    return {
        "form": [worker.profile.engine, worker.profile.variant, len(weights)],
        "largest": max(each.float().abs().max().item() for each in weights),
        "difference": row_difference(quantized(scheme, model=original()), 7, choice),
        "compilations": counts.compilations,
        "fallbacks": [*counts.cpu_fallbacks, *counts.eager_fallbacks],
        "operations": list(counts.operations),
    }


def refusal(folder, **settings):
    try:
        start(folder, **settings)
    except Refused as error:
        return str(error)
    return None


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    compiled = job(folder, "llama")
    with patch.object(SelfChecker, "run", return_value=None):  # It would take most of each start.
        results = {
            "compiled": compiled,
            "qwen2": job(folder, "qwen2", **EAGER),
            "qwen3": job(folder, "qwen3", **EAGER),
            "offloaded": job(folder, "llama", loading=LoadingOptions(disk_offload=True, offload_memory_bytes=170_000)),
            "soft caps": job(folder, "gemma2", **EAGER),
            "fused caps": refusal(folder / "gemma2", gaudi=GaudiOptions(hpu_mode="eager", use_flash_attention=True)),
            "plain": job(folder, "mistral", gaudi=GaudiOptions(hpu_mode="eager", use_flash_attention=False)),
            "images": image_job(folder / "images"),
            **fp8_workers(folder),
            "fp8-tensor": fp8_checkpoint(folder, "fp8-tensor", **EAGER),
            "fp8-channel experts": fp8_checkpoint(folder, "fp8-channel", "mixtral", dtype="auto", **EAGER),
            "fp8-block experts": fp8_checkpoint(folder, "fp8-block", "mixtral", **EAGER),
        }
    print(json.dumps(results | {"mixture": mixture_in_fp8(folder)}))
