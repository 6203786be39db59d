"""LoRA adapters that rows choose between. The model is unchanged: each adapted linear layer holds `lora_weights`."""

import json
import warnings
from typing import Any

import torch

from warmbatch_worker.checkpoints.model import reading
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.validation import require
from warmbatch_worker.engines.planned.hf_model import decoder_of
from warmbatch_worker.engines.planned.lora import LoraWeights
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.adapters import wrapped
from warmbatch_worker.loading.source import ModelSource, adapter_config, optional_file

# Each of these changes more than a linear layer's output, or the base's own weights.
_BEYOND_LORA = (
    *("use_dora", "lora_bias", "modules_to_save", "layer_replication", "trainable_token_indices"),
    *("target_parameters", "alora_invocation_tokens", "use_qalora", "arrow_config"),
)
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def check(plan: ResolvedConfig) -> None:
    require("peft", "An adapter", "peft")
    others = {
        "an adapter for all rows": plan.models.adapter,
        "FP8": plan.settings.fp8,
        "4-bit weights": plan.is_four_bit,
        "--disk-offload": plan.route == "offload",
        "--tensor-parallel": plan.ranks > 1,
    }
    if other := next((name for name, is_given in others.items() if is_given), None):
        raise Refused(f"--adapter NAME=PATH and {other} cannot be combined; leave one out.")
    for _, source in plan.models.row_adapters:
        described = adapter_config(source)
        extras = {
            "has a chat template of its own": _has_own_template(source, plan.models.main),
            f"is a {described.get('peft_type')}": described.get("peft_type") != "LORA",
            f"was trained for {described.get('task_type')}": described.get("task_type") not in (None, "CAUSAL_LM"),
            "has biases": described.get("bias", "none") != "none",
            "changes the base's weights": described.get("init_lora_weights", True) not in _HARMLESS_STARTS,
            **{f"has {key}": described.get(key) for key in _BEYOND_LORA},
        }
        if extra := next((text for text, applies in extras.items() if applies), None):
            raise _not_plain(source, extra)


def attach(model: Any, plan: ResolvedConfig) -> None:
    """They are numbered from 1, in their order. PEFT reads them, so that ranks and scales are what it makes of them."""
    from peft.tuners import lora

    decoder = decoder_of(model)
    for number, (_, source) in enumerate(plan.models.row_adapters, 1):
        with reading(source, "adapter"), warnings.catch_warnings(action="ignore"), torch.no_grad():
            wrapper = wrapped(model, source, may_change_embeddings=False)
        mixtures = (each for each in decoder.modules() if type(each).__name__.endswith("SparseMoeBlock"))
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
    """Rows are rendered with the base's template, so an adapter that was trained on another would get wrong prompts."""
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
