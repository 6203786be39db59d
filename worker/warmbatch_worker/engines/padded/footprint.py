"""Upper estimates of the bytes that a model's work takes on one rank, from its configuration alone."""

from dataclasses import asdict, dataclass
from typing import Any

from warmbatch_worker.engines.padded.gaudi_options import FusedAttention

_BYTES_PER_SCORE = 12  # Plain attention holds a score three times, twice of them in float32.
_BYTES_PER_FUSED_SCORE = 4  # Unless it recomputes them, the fused kernel keeps its probabilities.
_BYTES_PER_MASK_VALUE = 24  # A mask is made in several steps, from integers.
_SAMPLER_COPIES = 12  # Of a row's logits, in float32. Sorting takes the most.


@dataclass(frozen=True, kw_only=True)
class Footprint:
    cache: int  # For each token in the KV cache.
    cache_read: int  # For each cached token, while one layer of a decode step converts, repeats and scores it.
    activations: int  # For each token of a prefill pass.
    graph: int  # What a recorded graph may keep for each token that it computes: two hidden states in a layer.
    logits: int  # For each position that gets any, in the model's type and in float32.
    sampler: int  # For each row.
    heads: int

    @classmethod
    def of(cls, config: Any, ranks: int, itemsize: int, has_fp8_cache: bool) -> "Footprint":
        """Families name their sizes differently, so a size that is not found is taken to be large."""
        config = config.get_text_config()
        if getattr(config, "is_heterogeneous", False):  # Its layers differ in size, and each counts as the largest.
            each = [asdict(cls.of(layer, ranks, itemsize, has_fp8_cache)) for layer in config.per_layer_config]
            return cls(**{name: max(sizes[name] for sizes in each) for name in each[0]})
        hidden = config.hidden_size
        layers = config.num_hidden_layers
        heads = getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or hidden // heads
        kv_width = head_size * (getattr(config, "num_key_value_heads", None) or heads) // ranks
        query_width = head_size * heads // ranks
        experts = getattr(config, "num_experts_per_tok", None) or 1
        inner = (getattr(config, "intermediate_size", None) or 4 * hidden) * experts // ranks
        own_heads = max(1, heads // ranks)
        return cls(
            cache=2 * layers * kv_width * (1 if has_fp8_cache else itemsize),
            cache_read=(2 * kv_width + query_width) * itemsize + own_heads * _BYTES_PER_SCORE + _BYTES_PER_MASK_VALUE,
            activations=4 * (4 * hidden + 4 * query_width + 3 * inner),
            graph=(2 * layers + 1) * hidden * itemsize,
            logits=config.vocab_size * (itemsize + 4),
            sampler=config.vocab_size * 4 * _SAMPLER_COPIES,
            heads=own_heads,
        )

    def prefill(self, length: int, fused: FusedAttention) -> int:
        """Return the working memory for one row of that length, without its cache and its logits."""
        score = _BYTES_PER_SCORE
        if fused.in_prefill:
            score = 0 if fused.recompute else _BYTES_PER_FUSED_SCORE
        return length * self.activations + length**2 * (self.heads * score + _BYTES_PER_MASK_VALUE)

    def prefill_graph(self, length: int) -> int:
        """Return what a recorded prefill keeps for one row of that length: its hidden states and its mask."""
        return length * self.graph + length**2 * 4
