"""The plain forward pass of a model that writes text: a whole row at once, with no graph, compilation or cache."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import DynamicCache

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.engines.fp8_linear import Fp8Linear, plain_product
from warmbatch_worker.engines.planned.backend import CacheShape
from warmbatch_worker.engines.planned.hf_model import activations_of
from warmbatch_worker.engines.planned.lora import lora_weights_of
from warmbatch_worker.selfcheck.module_copy import copy_modules


class PlainShape(NamedTuple):
    """What every row is padded to, so that a card compiles the plain pass once."""

    length: int  # A prompt with its answer.
    positions: int  # How many of an answer's last tokens are compared.


class PlainRow(NamedTuple):
    prompt: list[int]  # With an adapter's virtual tokens.
    answer: list[int]
    adapter: int


class PlainModel:
    def __init__(
        self, model: Any, resolved: ResolvedConfig, end_graph: Callable[[], None], unquantized: dict[str, nn.Module]
    ) -> None:
        """Call it before the model is given graphs or kernels. It takes no memory, as it shares the weights.

        `unquantized` has, by name, the modules without weights as they were before any conversion to FP8.
        """
        self._model = copy_modules(model)
        self._resolved = resolved
        self._like = activations_of(model)
        self._adapter = 0
        self._nudge = 0.0
        self._model._forward_pre_hooks.clear()  # These are the padded engine's repairs of `generate()`.
        self._model._forward_hooks.clear()
        for name, module in list(self._model.named_modules()):
            # These are attention's products. FP8 has measured them for the engine's use of them, or not at all.
            if type(module).__name__.startswith("Patched") and name in unquantized:
                self._model.set_submodule(name, unquantized[name])
        modules = list(self._model.modules())
        for embedding in {self._model.get_input_embeddings(), *(m for m in modules if isinstance(m, nn.Embedding))}:
            embedding.register_forward_hook(lambda _module, _inputs, out: nudged(out, self._nudge))
        for module in modules:
            if isinstance(module, Fp8Linear):
                module.product = plain_product
        for layer in filter(lora_weights_of, modules):
            layer.register_forward_hook(self._add_adapter)
        for layer in next((each for each in modules if isinstance(each, nn.ModuleList)), []):
            layer.register_forward_hook(lambda *_: end_graph())  # Then lazy mode compiles one layer, and not all.

    @torch.no_grad()
    def logprobs(self, row: PlainRow, shape: PlainShape, nudge: float) -> Tensor:
        """Return the log-probabilities from which the answer's last tokens were drawn, `[tokens, vocabulary]`."""
        self._adapter = row.adapter
        self._nudge = nudge
        if self._model.config.is_encoder_decoder:
            inputs, first = self._encoder_decoder_inputs(row, shape)
        else:
            inputs, first = self._decoder_inputs(row, shape)
        places = list(range(first, first + len(row.answer)))[-shape.positions :]
        logits = self._model(**inputs, return_dict=True).logits[0]
        chosen: Tensor = logits.index_select(0, self._padded(places, shape.positions)[0]).cpu()
        return chosen[: len(places)].float().log_softmax(-1)

    def _decoder_inputs(self, row: PlainRow, shape: PlainShape) -> tuple[dict[str, Any], int]:
        """Return the arguments of `forward`, and the position whose logits give the answer's first token.

        The padding is on the right, where a causal model does not look, so it needs no mask.
        """
        resolved = self._resolved
        has_prefix = resolved.adaptation.style == "prefix"
        skipped = resolved.virtual_tokens if has_prefix else 0
        cached = resolved.adaptation.length if has_prefix else 0
        length = shape.length - skipped
        inputs: dict[str, Any] = {
            "input_ids": self._padded(row.prompt[skipped:] + row.answer, length),
            "attention_mask": self._padded([1] * (cached + length), cached + length),
            "use_cache": has_prefix,
        }
        positions = list(range(cached, cached + length))
        if resolved.engine == "planned":
            # Some rotary embeddings rescale by the largest position, which for that engine is always the context's.
            positions[-1] = resolved.context - 1
        if resolved.engine == "planned" or has_prefix:
            inputs["position_ids"] = self._padded(positions, length)
        if has_prefix:
            inputs |= self._prefix_inputs(length)
        return inputs, len(row.prompt) - skipped - 1

    def _prefix_inputs(self, length: int) -> dict[str, Any]:
        """Return the arguments that put an adapter's learned keys and values before `length` tokens."""
        model = self._model
        cached = self._resolved.adaptation.length
        if self._resolved.engine == "planned":
            table = model.learned_prefix.states
        else:
            table = next(iter(model.prompt_encoder.values())).embedding.weight
        cache = CacheShape.of(model.config)
        states = table.to(self._like.dtype).view(cached, cache.layers, 2, 1, cache.kv_heads, cache.head_size)
        layers = [(keys, values) for keys, values in states.permute(1, 2, 3, 4, 0, 5).contiguous()]
        if self._resolved.uses_optimum_habana:
            causal = torch.ones(1, 1, length, cached + length, dtype=self._like.dtype).tril(cached)
            return {
                "past_key_values": layers,
                "attention_mask": causal.to(self._like.device),
                "token_idx": self._padded([length], 1)[0],
                "num_virtual_tokens": cached,
            }
        past = DynamicCache()
        for number, (keys, values) in enumerate(layers):
            past.update(keys, values, number)
        return {"past_key_values": past}

    def _encoder_decoder_inputs(self, row: PlainRow, shape: PlainShape) -> tuple[dict[str, Any], int]:
        generation = self._model.generation_config
        start = generation.decoder_start_token_id
        padded = partial(self._padded, length=shape.length)
        inputs = {
            "input_ids": padded(row.prompt),
            "attention_mask": padded([1] * len(row.prompt)),
            "decoder_input_ids": padded([generation.bos_token_id if start is None else start, *row.answer]),
            "use_cache": False,
        }
        return inputs, 0

    def _padded(self, values: list[int], length: int) -> Tensor:
        return torch.tensor([values + [0] * (length - len(values))]).to(self._like.device)

    def _add_adapter(self, layer: Any, inputs: tuple[Tensor], out: Tensor) -> Tensor:
        if (weights := lora_weights_of(layer).get(self._adapter)) is None:
            return out
        down, up = (each.to(out.device, out.dtype) for each in weights)
        return out + linear(linear(inputs[0], down), up)


def nudged(embeddings: Tensor, share: float) -> Tensor:
    """Return the embeddings, with their values made larger and smaller in turn by that share."""
    signs = 1 - 2 * (torch.arange(embeddings.shape[-1]) % 2)
    return embeddings * (1 + share * signs).to(embeddings.dtype).to(embeddings.device)


def weightless_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if next(module.parameters(), None) is None}
