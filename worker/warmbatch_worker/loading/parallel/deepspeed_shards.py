"""One rank's share of a model, cut by DeepSpeed."""

import io
import json
import logging
from contextlib import redirect_stdout
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import safetensors
import torch

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.validation import require
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.model import empty_model, load_weights
from warmbatch_worker.loading.source import ModelSource
from warmbatch_worker.loading.unused_weights import check_unused
from warmbatch_worker.scratch import fresh_folder

_LLAMA = "self_attn.o_proj", "mlp.down_proj"
_BLOOM = "self_attention.dense", "mlp.dense_4h_to_h"
# The injection policy: a layer's parts whose results are summed over the ranks. Each type is tested.
SUMMED = {
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text", "llama", "mistral", "qwen2", "qwen3"), _LLAMA),
    **dict.fromkeys(("bloom", "falcon"), _BLOOM),
    "gpt_neox": ("attention.dense", "mlp.dense_4h_to_h"),
    "mpt": ("attn.out_proj", "ffn.down_proj"),
}
_FILLED_FROM_FILES = ("bloom", "falcon", "llama", "mistral", "qwen2", "qwen3")  # It knows all their modules.
_SCOPED = ("falcon", "gemma", "llama", "qwen2")  # optimum-habana's versions of these ask for each sum themselves.


def check(plan: ResolvedConfig, device: str, config: Any) -> None:
    require("deepspeed", "--tensor-parallel without --parallel-strategy native", "deepspeed")
    if config.model_type not in SUMMED:
        raise Refused(
            f"--tensor-parallel splits only {', '.join(sorted(SUMMED))}, not {config.model_type}; leave it out."
        )
    if config.model_type == "falcon" and (config.alibi or (config.multi_query and not config.new_decoder_architecture)):
        raise Refused("--tensor-parallel cannot split a Falcon with ALiBi or a single KV head; leave it out.")
    if plan.settings.fp8 and device == "cpu":
        raise Refused("Neural Compressor converts DeepSpeed's layers only on Gaudi; use --parallel-strategy native.")


def load(plan: ResolvedConfig, source: ModelSource, device: str) -> Any:
    deepspeed, dtype = _started(), getattr(torch, plan.dtype)
    with deepspeed.OnDevice(dtype=dtype, device="meta"):
        model = empty_model(source, dtype)
    kind, options = model.config.model_type, {}
    if kind in _FILLED_FROM_FILES and (files := _files_with_all_of(model, source)):
        listing = fresh_folder(plan.settings.scratch_dir) / "checkpoints.json"
        listing.write_text(json.dumps({"type": "ds_model", "checkpoints": files, "version": 1.0}))
        options["checkpoint"] = str(listing)
    else:
        model = load_weights(source, dtype)
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    exact = {name: buffer for name, buffer in model.named_buffers() if buffer.dtype == torch.float32}
    # Graphs are left off: all that Intel's fork does for them is what our own start-up does next, after FP8.
    model = deepspeed.init_inference(
        model,
        dtype=dtype,
        tensor_parallel={"tp_size": plan.ranks},
        injection_policy={type(layers[0]): SUMMED[kind]},
        **options,
    ).module
    for name, buffer in exact.items():  # It rounds the rotary frequencies too.
        model.get_buffer(name).data = buffer.to(model.get_buffer(name).device)
    if device == "hpu" and plan.engine == "padded" and kind in _SCOPED:
        _scope_sums(model, deepspeed.module_inject.layers.LinearAllreduce)
    return model.eval().requires_grad_(False)


@cache
def _started() -> Any:
    with redirect_stdout(io.StringIO()):
        import deepspeed
        import tqdm

        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        deepspeed.module_inject.replace_module.tqdm = SimpleNamespace(tqdm=partial(tqdm.tqdm, disable=True))
        # On a CPU it would compile a kernel at start-up, in which ranks wait for each other by spinning.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist_backend=torch.distributed.get_backend(), verbose=False)
    return deepspeed


def _files_with_all_of(model: Any, source: ModelSource) -> list[str]:
    """Empty unless they have every weight by its name: DeepSpeed would leave a missing one uninitialised."""
    assert source.folder
    named = model.base_model if model.config.model_type == "bloom" else model  # As in BLOOM's own checkpoints.
    index, missing = source.folder / "model.safetensors.index.json", dict(named.named_parameters())
    names = set(json.loads(index.read_text())["weight_map"].values()) if index.is_file() else {"model.safetensors"}
    paths = sorted(str(path.absolute()) for name in names if (path := source.folder / name).is_file())
    unused: set[str] = set()
    for each in paths:
        with safetensors.safe_open(each, "pt") as file:
            held = set(file.keys())
            unused |= held - named.state_dict().keys()
            # It also takes a module's bias from the file that has its weight.
            for name in [name for name in held & missing.keys() if f"{name.rpartition('.')[0]}.weight" in held]:
                if file.get_slice(name).get_shape() == list(missing[name].shape):
                    del missing[name]
    if missing:
        return []
    check_unused(source.name, model.config, unused - {"lm_head.weight"})  # BLOOM's is its embeddings again.
    return paths


def _scope_sums(model: Any, summing: type) -> None:
    from optimum.habana.transformers.models.modeling_all_models import ScopedLinearAllReduce

    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is summing:
                setattr(parent, name, ScopedLinearAllReduce(mod=child))
