"""Loads 4-bit weights: GPTQ through transformers or Neural Compressor, or a folder that the latter saved."""

import importlib.util
import io
import logging
import os
import re
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import nn

from warmbatch_worker.checkpoints.model import empty_model, generation_config, load_weights, reading
from warmbatch_worker.checkpoints.source import ModelSource, model_files
from warmbatch_worker.checkpoints.unused_weights import check_unused
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.errors import Refused, require
from warmbatch_worker.options import option_set_to
from warmbatch_worker.scratch import fresh_folder


def check(resolved: ResolvedConfig, config: Any) -> None:
    if config.is_encoder_decoder:
        raise Refused("4-bit weights are for decoder-only models; use the unquantized model.")
    if resolved.loader == "gptq":
        is_old = transformers.__version__.startswith("4.")
        require("optimum", option_set_to("load_format", "gptq"), "gptq")
        kernels = "auto_gptq" if is_old and importlib.util.find_spec("auto_gptq") else "gptqmodel"
        require(kernels, option_set_to("load_format", "gptq"), "gptq")
        return
    for package in ("neural_compressor", "accelerate"):
        require(package, "A 4-bit model", "4bit")
    described = getattr(config, "quantization_config", None) or {}
    # It would read their zero points as the first format's, which are one lower.
    if (layout := described.get("checkpoint_format") or described.get("format") or "gptq") != "gptq":
        raise Refused(
            f"Neural Compressor cannot read the checkpoint's format, {layout}; "
            f"use {option_set_to('load_format', 'gptq')}."
        )


def load(resolved: ResolvedConfig) -> Any:
    with redirect_stdout(io.StringIO()):  # These libraries print as they go.
        if resolved.loader == "gptq":
            return _through_transformers(resolved)
        return _through_neural_compressor(resolved)


def _through_transformers(resolved: ResolvedConfig) -> Any:
    device = resolved.device
    options: dict[str, Any] = {} if device == "hpu" else {"device_map": device}
    if device != "cuda" and transformers.__version__.startswith("4."):
        options["quantization_config"] = transformers.GPTQConfig(bits=4, use_exllama=False)
    return load_weights(resolved.models.main, getattr(torch, resolved.dtype), **options)


def _through_neural_compressor(resolved: ResolvedConfig) -> Any:
    os.environ.setdefault("LOGLEVEL", "ERROR")
    from neural_compressor.torch import quantization
    from neural_compressor.torch.utils.auto_accelerator import auto_detect_accelerator

    logging.getLogger("neural_compressor").setLevel(logging.ERROR)
    main = resolved.models.main
    source = resolved.models.inc_weights or main
    dtype = getattr(torch, resolved.dtype)
    device = "hpu" if auto_detect_accelerator().name() == "hpu" else "cpu"
    if resolved.models.inc_weights:
        options = {"format": "default", "original_model": load_weights(main, dtype)}
    else:
        options = {"format": "huggingface", "torch_dtype": dtype, "trust_remote_code": main.trust_remote_code}
    links = _linked(source, resolved.settings.scratch_dir)
    if not resolved.models.inc_weights:
        _check_whole(replace(source, folder=links), dtype)
    with reading(source, "4-bit weights"):
        model = quantization.load(str(links), device=device, **options)
    if not any(hasattr(module, "qweight") for module in model.modules()):
        raise Refused(f"{source.name} holds no 4-bit layer of {main.name}; check that they belong together.")
    model.generation_config = generation_config(source) or generation_config(main) or model.generation_config
    if device == "cpu":
        _expand(model, dtype)
    return model.eval().requires_grad_(False)


def _check_whole(source: ModelSource, dtype: torch.dtype) -> None:
    """Refuse a checkpoint that lacks any weight. Neural Compressor takes missing scales and zero points for zeros."""
    assert source.folder
    held: set[str] = set()
    with reading(source, "4-bit weights"), torch.device("meta"):
        for path in source.folder.glob("*.safetensors"):
            with safetensors.safe_open(path, "pt") as file:
                held.update(file.keys())
        model = empty_model(source, dtype)
    if not held:
        raise Refused(f"{source.name} has no safetensors files, which 4-bit weights must be in; save it again.")
    for name, _ in model.named_parameters():
        packed = {name.removesuffix("weight") + part for part in ("qweight", "qzeros", "scales")}
        if name not in held and not packed <= held:
            raise Refused(f"{source.name} has no weights for {name}; use a whole checkpoint.")
    unpacked = {re.sub(r"\.(qweight|qzeros|scales|g_idx|scale_bf16_to_fp8)$", ".weight", name) for name in held}
    check_unused(source.name, model.config, unpacked - model.state_dict().keys())


def _linked(source: ModelSource, scratch: str | None) -> Path:
    """Return a scratch folder of links to the source's files.

    On Gaudi, Neural Compressor writes repacked weights beside those it reads, which would change the source's version.
    """
    folder = fresh_folder(scratch)
    for name, path in model_files(source).items():
        if "/" not in name:
            (folder / path.name).symlink_to(path.absolute())
    return folder


def _expand(model: Any, dtype: torch.dtype) -> None:
    """Turn the packed layers into plain ones, which any kernel can run. Off Gaudi they would become float32 anyway."""
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            packed = getattr(child, "linear", child)
            scale = getattr(child, "input_scale", 1.0)  # AWQ scales inputs.
            if hasattr(packed, "qweight"):
                linear = nn.Linear(packed.in_features, packed.out_features, bias=False, device="meta")
                linear.weight = nn.Parameter((packed.recover().float() * scale).to(dtype))
                if packed.bias is not None and packed.bias.any():
                    linear.bias = nn.Parameter(packed.bias.to(dtype))
                setattr(parent, name, linear)
