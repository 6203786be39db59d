"""Loads one rank's share of a model through DeepSpeed."""

import io
import json
import logging
from contextlib import redirect_stdout
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import safetensors
import torch

from warmbatch_worker.architectures.row import DeepSpeedSupport
from warmbatch_worker.architectures.table import architecture_of, model_types
from warmbatch_worker.checkpoints.model import empty_model, load_weights
from warmbatch_worker.checkpoints.source import ModelSource, safetensors_in
from warmbatch_worker.checkpoints.unused_weights import check_unused
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.errors import Refused, require
from warmbatch_worker.options import option_name, option_set_to
from warmbatch_worker.scratch import fresh_folder


def check(config: Any) -> None:
    require(
        "deepspeed",
        f"{option_name('tensor_parallel')} without {option_set_to('parallel_strategy', 'native')}",
        "deepspeed",
    )
    support = architecture_of(config).deepspeed
    remedy = f"leave it out, or use {option_set_to('engine', 'vllm')}"
    if support is None:
        able = ", ".join(model_types(lambda each: each.deepspeed))
        raise Refused(f"{option_name('tensor_parallel')} splits only {able}, not {config.model_type}; {remedy}.")
    if unsplittable := support.unsplittable(config):
        raise Refused(f"{option_name('tensor_parallel')} cannot split {unsplittable}; {remedy}.")


def load(resolved: ResolvedConfig, source: ModelSource) -> Any:
    deepspeed = _start_deepspeed()
    dtype = getattr(torch, resolved.dtype)
    with deepspeed.OnDevice(dtype=dtype, device="meta"):
        model = empty_model(source, dtype)
    architecture = architecture_of(model.config)
    support = architecture.deepspeed
    assert support is not None
    options = {}
    can_read_share = support.reads_checkpoint and fills_every_module(model)
    if can_read_share and (files := _files_with_all_of(model, source, support)):
        listing = fresh_folder(resolved.settings.scratch_dir) / "checkpoints.json"
        listing.write_text(json.dumps({"type": "ds_model", "checkpoints": files, "version": 1.0}))
        options["checkpoint"] = str(listing)
    else:
        model = load_weights(source, dtype)
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    float32_buffers = {name: buffer for name, buffer in model.named_buffers() if buffer.dtype == torch.float32}
    # Graphs are left off: all that Intel's fork does for them is what our own start-up does next, after FP8.
    model = deepspeed.init_inference(
        model,
        dtype=dtype,
        tensor_parallel={"tp_size": resolved.ranks},
        injection_policy={type(layers[0]): support.summed},
        **options,
    ).module
    for name, buffer in float32_buffers.items():  # It rounds the rotary frequencies too.
        model.get_buffer(name).data = buffer.to(model.get_buffer(name).device)
    if resolved.uses_optimum_habana and architecture.gaudi.scoped_all_reduce:
        _scope_sums(model, deepspeed.module_inject.layers.LinearAllreduce)
    return model.eval().requires_grad_(False)


def fills_every_module(model: Any) -> bool:
    """Return whether this DeepSpeed reads all the model's weights from a checkpoint.

    It knows modules by their names and skips the others. Releases before May 2025 do not know Qwen3's norms.
    """
    from deepspeed.module_inject.auto_tp import Loading

    return all(Loading.is_load_module(module) for module in model.modules() if list(module.parameters(recurse=False)))


@cache
def _start_deepspeed() -> Any:
    with redirect_stdout(io.StringIO()):
        import deepspeed
        import tqdm

        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        deepspeed.module_inject.replace_module.tqdm = SimpleNamespace(tqdm=partial(tqdm.tqdm, disable=True))
        # On a CPU it would compile a kernel at start-up, in which ranks wait for each other by spinning.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist_backend=torch.distributed.get_backend(), verbose=False)
    return deepspeed


def _files_with_all_of(model: Any, source: ModelSource, support: DeepSpeedSupport) -> list[str]:
    """Return the checkpoint's files, or none if any weight is not in them: DeepSpeed would leave it uninitialised."""
    assert source.folder
    named = model.base_model if support.checkpoint_of_base_model else model
    missing = dict(named.named_parameters())
    paths = [str(path.absolute()) for path in safetensors_in(source.folder) if path.is_file()]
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


def _scope_sums(model: Any, all_reduce_class: type) -> None:
    from optimum.habana.transformers.models.modeling_all_models import ScopedLinearAllReduce

    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is all_reduce_class:
                setattr(parent, name, ScopedLinearAllReduce(mod=child))
