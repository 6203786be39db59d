"""Runs a Hugging Face model on a flat batch, with our attention in place of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from warmbatch_worker.architectures.table import planned_support
from warmbatch_worker.engines.planned.backend import Attend, AttentionParams
from warmbatch_worker.engines.planned.images.inputs import TokenImages, rotary_axes
from warmbatch_worker.engines.planned.llama4 import adapt_llama4
from warmbatch_worker.engines.planned.lora import LoraHooks
from warmbatch_worker.engines.weight_swap import check_same_tensors, swap_tensors
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name

_ATTENTION = "warmbatch"

Forward = Callable[..., Any]


def decoder_of(model: Any) -> Any:
    """Return the model without its output head. Gemma 3's `base_model` is wrong in transformers 4.55."""
    return model.model if hasattr(model, "model") else model.base_model


def layers_of(model: Any) -> torch.nn.ModuleList:
    return next(module for module in decoder_of(model).modules() if isinstance(module, torch.nn.ModuleList))


def is_stock(module: Any) -> bool:
    """Return whether a module is transformers' own, with its weights at hand. Offloaded ones come only with a call."""
    is_offloaded = any(hasattr(each, "_hf_hook") for each in module.modules())
    return type(module).__module__.startswith("transformers.") and not is_offloaded


def activations_of(model: Any) -> Tensor:
    """Return an empty tensor with the device and type of the hidden states.

    It is made from the embedding, which is never quantized or offloaded.
    """
    like: Tensor = model.get_input_embeddings().weight.new_empty(0)
    return like


def attention_params_of(attention: Any) -> AttentionParams:
    """Read the parameters off an attention module of a listed type, for code that takes its place."""
    config = attention.config
    support = planned_support(config)
    if support.scale_in_config:
        scale = attention.head_dim**-0.5 if config.scale_attn_weights else 1.0
        return AttentionParams(scale / (attention.layer_idx + 1) if config.scale_attn_by_inverse_layer_idx else scale)
    softcap = config.attn_logit_softcapping if support.caps_attention_scores else None
    return AttentionParams(float(attention.scaling), float(softcap or 0))


class RotaryTable(torch.nn.Module):
    """A rotary embedding computed once. Some kinds rescale by the longest row at hand, which ties rows together."""

    def __init__(self, rotary: torch.nn.Module, context: int, like: Tensor) -> None:
        super().__init__()
        self._rotary = rotary
        self._context = context
        self._like = like
        self._tables: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def table(self, *layer_type: Any) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines, each `[context, size]`."""
        if layer_type not in self._tables:
            positions = torch.arange(self._context, device=self._like.device)[None]
            cos, sin = self._rotary(self._like, positions, *layer_type)
            self._tables[layer_type] = cos[0].contiguous(), sin[0].contiguous()
        return self._tables[layer_type]

    def forward(self, _: Tensor, position_ids: Tensor, *layer_type: Any) -> tuple[Tensor, Tensor]:
        """`position_ids` is `[1, tokens]`, or `[1, tokens, size]` if each element of a head has its own."""
        cos, sin = self.table(*layer_type)
        if position_ids.ndim == 3:
            return cos.gather(0, position_ids[0])[None], sin.gather(0, position_ids[0])[None]
        return cos[position_ids], sin[position_ids]


def _tabulate_rotations(decoder: Any, context: int, like: Tensor) -> None:
    for name, child in list(decoder.named_children()):
        if name.startswith("rotary_emb"):
            setattr(decoder, name, RotaryTable(child, context, like))


class _LayerAttention:
    """What one layer calls for attention. It holds no layer's number, so that one compiled graph serves all layers."""

    def __init__(self, attend: Attend, prefix: tuple[Tensor, Tensor, Tensor] | None) -> None:
        self._attend = attend
        self._prefix = prefix
        self.was_called = False

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        self.was_called = True
        if self._prefix is not None:
            is_virtual, keys, values = self._prefix
            key = torch.where(is_virtual, keys.to(key.dtype), key)
            value = torch.where(is_virtual, values.to(value.dtype), value)
        return self._attend(query, key, value, params)


class HfModel:
    def __init__(
        self,
        model: Any,
        context: int,
        activations: Tensor,
        forward_of: Callable[[Any], Forward] = lambda layer: layer.forward,
    ) -> None:
        """`activations` is any tensor with the device and type of the hidden states.

        `forward_of` returns what runs a decoder layer in our passes. Other callers still get the layer's own `forward`.
        """
        self._model = model
        self._lora = LoraHooks(model)
        self._rotary_axes = rotary_axes(model.config, activations.device)
        AttentionInterface.register(_ATTENTION, _attention)
        model.config._attn_implementation = _ATTENTION
        model.config.pad_token_id = None  # Some models would look for it in the tokens, which waits for the device.
        if model.config.model_type == "llama4_text":
            adapt_llama4(decoder_of(model), context)
        else:
            _tabulate_rotations(decoder_of(model), context, activations)
        for number, layer in enumerate(layers_of(model)):
            layer.forward = partial(_run_layer, number, layer.forward, forward_of(layer))

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        adapters: Tensor,
        attention_of: Callable[[int], Attend],
        images: TokenImages | None = None,
    ) -> Tensor:
        """Return the last hidden states, `[tokens, width]`. `attention_of` takes a layer's number."""
        self._lora.adapters = adapters
        prefix = getattr(self._model, "learned_prefix", None)
        observed = getattr(self._model, "attention_observer", lambda _, attend: attend)
        attentions = [
            _LayerAttention(observed(layer, attention_of(layer)), None if prefix is None else prefix(layer, tokens))
            for layer in range(self._model.config.num_hidden_layers)
        ]
        hidden: Tensor = decoder_of(self._model)(
            **self._inputs(tokens, positions, images),
            use_cache=False,
            return_dict=True,
            attentions=attentions,
        ).last_hidden_state
        if not all(each.was_called for each in attentions):
            raise Refused(
                f"{type(self._model).__name__} brings its own attention code, which the planned engine cannot drive; "
                f"leave out {option_name('trust_remote_code')} to use transformers' version of the model."
            )
        return hidden[0]

    def _inputs(self, tokens: Tensor, positions: Tensor, images: TokenImages | None) -> dict[str, Any]:
        if images is None:
            return {"input_ids": tokens[None], "position_ids": positions[None]}
        inputs = {
            "inputs_embeds": images.embed(self._model.get_input_embeddings()(tokens))[None],
            "position_ids": positions[None],
            "images": images,
        }
        if (indices := images.rotary_indices(positions, self._rotary_axes)) is not None:
            # With its masks given, the model uses the positions only for the rotation.
            inputs |= {"position_ids": indices[None], "attention_mask": dict.fromkeys(self._model.config.layer_types)}
        return inputs

    def prepare_swap(self, other: Any) -> Any:
        check_same_tensors(self._model, other)
        return other

    def swap_weights(self, other: Any) -> None:
        swap_tensors(self._model, other)

    def logits(self, hidden: Tensor) -> Tensor:
        head = self._model.get_output_embeddings()  # DeepSpeed's takes only a batch of sequences.
        return finish_logits(head(hidden[None])[0], self._model.config)


def finish_logits(logits: Tensor, config: Any) -> Tensor:
    """Scale or soft-cap the logits in float32, if the model does so. This may overwrite them."""
    support = planned_support(config)
    if support.divides_logits:
        logits = logits.float().div_(config.logits_scaling)
    if support.multiplies_logits:
        logits = logits.float().mul_(config.logit_scale)
    cap = getattr(config, "final_logit_softcapping", None)
    return logits.float().div_(cap).tanh_().mul_(cap) if cap else logits


def _run_layer(
    number: int,
    own: Forward,
    ours: Forward,
    *arguments: Any,
    attentions: list[Attend] | None = None,
    images: TokenImages | None = None,
    **keywords: Any,
) -> Any:
    if attentions is None:
        return own(*arguments, **keywords)
    hidden = ours(*arguments, attend=attentions[number], **keywords)
    return images.after_layer(number, hidden) if images else hidden


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_: Any,
    attend: Attend,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **__: Any,
) -> tuple[Tensor, None]:
    """Take the arguments of transformers' attention functions. The back end knows each layer's window."""
    if scaling is None:  # GPT-2 in transformers 4.55.
        params = attention_params_of(module)
    else:
        params = AttentionParams(float(scaling), float(softcap or 0), s_aux)
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return attend(query, key, value, params)[None], None
