"""optimum-habana's `generate()`: its options, and the models that can honour them."""

import inspect
from typing import Any

import torch
from torch import Tensor

from warmbatch_worker.architectures.table import architecture_of, model_types
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import DecodingOptions, given_options, spelled
from warmbatch_worker.engines.padded import gaudi_repairs
from warmbatch_worker.engines.padded.gaudi_options import fused_attention
from warmbatch_worker.engines.padded.generator import HfGenerator
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name, option_set_to

# optimum-habana ignores an option unless the model's `forward` has this argument.
_ARGUMENTS = {
    "trim_logits": "trim_logits",
    "attn_softmax_bf16": "attn_softmax_bf16",
    "reuse_cache": "reuse_cache",
    "bucket_internal": "cache_idx",
    "use_flash_attention": "use_flash_attention",
    "flash_attention_recompute": "flash_attention_recompute",
    "flash_attention_fast_softmax": "flash_attention_fast_softmax",
    "flash_attention_causal_mask": "valid_sequence_lengths",
}


class GaudiGenerator(HfGenerator):
    def __init__(
        self, model: Any, pad: int, decoding: DecodingOptions, assistant: Any, resolved: ResolvedConfig, mode: str
    ) -> None:
        from optimum.habana.checkpoint_utils import model_is_optimized

        super().__init__(model, pad, decoding, assistant)
        settings = resolved.settings
        gaudi = settings.gaudi
        self._gaudi = gaudi
        self._fused = fused_attention(model.config, resolved)
        self._is_lazy = mode in ("graphs", "lazy")
        self.has_graphs = False
        self._device = "hpu"
        self.is_padded &= model_is_optimized(model.config) and settings.static_shapes is not False
        self._takes = inspect.signature(model.forward).parameters.keys()
        self._check(given_options(*settings.groups))
        model.config.pad_token_id = pad  # Its beam search pads with this one.
        self._caches = gaudi_repairs.ReusedCaches(model) if gaudi.reuse_cache else None
        gaudi_repairs.keep_one_logit(model)
        if self.prefix_length:
            gaudi_repairs.mask_behind_prefix(model, self.prefix_length)
        if decoding.penalty_alpha:
            gaudi_repairs.report_hidden_states(model)
        if assistant is not None:
            gaudi_repairs.allow_drafts(model)
            gaudi_repairs.allow_drafts(assistant)

    def on_host(self) -> HfGenerator:
        self._device = "cpu"
        return self

    def merge_end_tokens(self, scores: Tensor, end_tokens: frozenset[int]) -> Tensor:
        if len(end_tokens) < 2 or not self.is_padded:
            return scores
        ends = torch.tensor(sorted(end_tokens), device=scores.device)
        best = scores.index_select(1, ends).amax(1, keepdim=True)
        return scores.index_fill(1, ends, -torch.inf).index_copy(1, ends[:1], best)

    def _generate(self, tokens: Tensor, mask: Tensor, arguments: dict[str, Any]) -> Tensor:
        gaudi = self._gaudi
        device = self._device
        self.model.config.eos_token_id = min(arguments.get("eos_token_id") or [-1])  # Its beams read this, as one id.
        for each in filter(None, (self.model, self.assistant)):  # Parts of it read these there, whatever a call says.
            each.generation_config.static_shapes = self.is_padded
            each.generation_config.ignore_eos = False
        if self._caches:
            self._caches.switch_to(len(tokens), tokens.shape[1], arguments["max_new_tokens"])
        options: dict[str, Any] = {
            "static_shapes": self.is_padded,
            "ignore_eos": False,
            "lazy_mode": self._is_lazy,
            "hpu_graphs": self.has_graphs,
            "limit_hpu_graphs": self.has_graphs and gaudi.limit_hpu_graphs is not False,
            "bucket_size": gaudi.bucket_size or -1,
            "trim_logits": self.is_padded and "trim_logits" in self._takes and gaudi.trim_logits is not False,
            **self._fused.arguments(self._fused.in_decode),
            "use_model_defaults": False,
        }
        as_given = _ARGUMENTS.keys() - options.keys() | {"reduce_recompile"}
        options |= {name: bool(getattr(gaudi, name)) for name in as_given}
        if self.prefix_length:  # Trimming would look for the last token as if the prefix were among the inputs.
            options |= {"num_virtual_tokens": self.prefix_length, "trim_logits": False}
        if gaudi.flash_attention_causal_mask:
            options["valid_sequence_lengths"] = mask.sum(1).to(device, torch.int32)
        if not gaudi.reduce_recompile:  # Else it pads them on the host first.
            tokens = tokens.to(device)
            mask = mask.to(device)
        sequences: Tensor = self.model.generate(input_ids=tokens, attention_mask=mask, **arguments, **options)
        return sequences

    def _plain_config(self, model: Any, kind: Any = None) -> Any:
        from optimum.habana.transformers.generation import GaudiGenerationConfig

        return super()._plain_config(model, GaudiGenerationConfig)

    def _check(self, given: list[str]) -> None:
        """Refuse the given options that optimum-habana would ignore or fail on with this model."""
        kind = self.model.config.model_type
        support = architecture_of(self.model.config).gaudi
        lacking = [name for name, argument in _ARGUMENTS.items() if argument not in self._takes]
        if "use_flash_attention" in lacking:  # Some such models use the kernel whatever they are told.
            lacking.append("no_use_flash_attention")
        if support.ignores_fast_softmax:
            lacking.append("flash_attention_fast_softmax")
        if not self.is_padded:
            lacking += ["static_shapes", "bucket_size", "reuse_cache", "trim_logits"]
            lacking += ["limit_hpu_graphs", "no_limit_hpu_graphs"]
        if self.is_encoder_decoder:
            lacking.append("bucket_size")
        if not support.reuse_cache:  # It asserts the model type, whatever `forward` takes.
            lacking.append("reuse_cache")
        if getattr(self.model.config, "use_sliding_window", False):
            raise Refused(f"optimum-habana ignores the sliding window of {kind} models; use a model without one.")
        if self._gaudi.attn_softmax_bf16 and self._gaudi.use_flash_attention:
            raise Refused(
                f"{option_name('attn_softmax_bf16')} is for plain attention, which "
                f"{option_name('use_flash_attention')} replaces; leave one out."
            )
        if self.prefix_length and (not support.prefix_tuning or not self.is_padded):
            able = ", ".join(model_types(lambda each: each.gaudi.prefix_tuning)).title()
            raise Refused(
                f"optimum-habana has prefix tuning only for {able}, in static shapes; "
                f"use {option_set_to('engine', 'planned')}."
            )
        if self.assistant is not None and not (
            support.assisted_decoding and architecture_of(self.assistant.config).gaudi.assisted_decoding
        ):
            able = ", ".join(model_types(lambda each: each.gaudi.assisted_decoding)).title()
            raise Refused(
                f"In optimum-habana only {able} models can have or be an {option_name('assistant_model')}; "
                "leave it out."
            )
        if name := next((name for name in lacking if name in given), None):
            raise Refused(f"optimum-habana has no {spelled(name)} for {type(self.model).__name__}; leave it out.")
