"""LoRA adapters that rows choose between. The model is unchanged: each adapted linear layer holds `lora_weights`."""

import json
import warnings
from typing import Any

import torch

from warmbatch_worker.checkpoints.model import reading
from warmbatch_worker.checkpoints.source import ModelSource, adapter_config, optional_file
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.engines.planned.experts import is_mixture
from warmbatch_worker.engines.planned.hf_model import decoder_of
from warmbatch_worker.engines.planned.lora import LoraWeights
from warmbatch_worker.errors import Refused, require
from warmbatch_worker.loading.adapters import wrap_with_peft

# Each of these changes more than a linear layer's output, or the base's own weights.
_BEYOND_LORA = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
    "use_qalora",
    "arrow_config",
)
_HARMLESS_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


def check(resolved: ResolvedConfig) -> None:
    require("peft", "An adapter", "peft")
    for _, source in resolved.models.row_adapters:
        if cause := _why_not_plain_lora(source, resolved.models.main):
            raise _not_plain(source, cause)


def _why_not_plain_lora(adapter: ModelSource, base: ModelSource) -> str | None:
    described = adapter_config(adapter)
    if _has_own_template(adapter, base):
        return "has a chat template of its own"
    if described.get("peft_type") != "LORA":
        return f"is a {described.get('peft_type')}"
    if described.get("task_type") not in (None, "CAUSAL_LM"):
        return f"was trained for {described['task_type']}"
    if described.get("bias", "none") != "none":
        return "has biases"
    if described.get("init_lora_weights", True) not in _HARMLESS_INITIALIZATIONS:
        return "changes the base's weights"
    return next((f"has {key}" for key in _BEYOND_LORA if described.get(key)), None)


def attach(model: Any, resolved: ResolvedConfig) -> None:
    """Give the model's layers the adapters' weights, numbered from 1.

    PEFT reads them, so that their ranks and scales are what it makes of them.
    """
    from peft.tuners import lora

    decoder = decoder_of(model)
    for number, (_, source) in enumerate(resolved.models.row_adapters, 1):
        with reading(source, "adapter"), warnings.catch_warnings(action="ignore"), torch.no_grad():
            wrapper = wrap_with_peft(model, source, may_change_embeddings=False)
        mixtures = filter(is_mixture, decoder.modules())
        allowed = set(decoder.modules()).difference(*(each.modules() for each in mixtures))
        for name, layer in model.named_modules():
            if not isinstance(layer, lora.LoraLayer):
                continue
            if type(layer) is not lora.Linear or layer not in allowed or layer.lora_variant:
                raise _not_plain(source, f"adapts {name}")
            down, up = (each["default"].weight.detach().float() for each in (layer.lora_A, layer.lora_B))
            base = layer.get_base_layer()
            base.lora_weights = getattr(base, "lora_weights", {}) | {
                number: LoraWeights(down, up * layer.scaling["default"])
            }
        wrapper.unload()
        vars(model).pop("peft_config", None)


def _not_plain(source: ModelSource, cause: str) -> Refused:
    return Refused(
        f"The adapter {source.name} {cause}, and rows can choose only plain LoRA on attention and dense layers; give "
        "it without NAME=, for all rows."
    )


def _has_own_template(adapter: ModelSource, base: ModelSource) -> bool:
    """Return whether the adapter was trained on another template than the base's, with which rows are rendered."""
    own = _template_of(adapter)
    return own is not None and own != _template_of(base)


def _template_of(source: ModelSource) -> str | None:
    with reading(source, "chat template"):
        if path := optional_file(source, "chat_template.jinja"):
            return path.read_text("utf-8").strip()
        path = optional_file(source, "tokenizer_config.json")
        template = json.loads(path.read_bytes()).get("chat_template") if path else None
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        return str(template).strip() if template else None
