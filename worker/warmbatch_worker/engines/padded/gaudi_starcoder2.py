"""Repairs optimum-habana's StarCoder2, which otherwise runs only with the fused kernel and without a reused cache."""

from typing import Any

from torch import Tensor


def repair_starcoder2() -> None:
    """Supply the two values that its attention reads, and that nothing gives it."""
    from optimum.habana.transformers.models.starcoder2 import modeling_starcoder2 as modeling

    attend = modeling.gaudi_eager_attention_forward
    initialize = modeling.GaudiStarcoder2Attention.__init__

    def attend_with_shape(module: Any, query: Tensor, *others: Any, **options: Any) -> Any:
        return attend(module, query, *others, input_shape=(query.shape[0], query.shape[2]), **options)

    def initialize_with_heads(attention: Any, config: Any, layer_idx: int | None = None) -> None:
        initialize(attention, config, layer_idx)
        attention.num_key_value_heads = config.num_key_value_heads  # DeepSpeed divides it by the number of ranks.

    modeling.gaudi_eager_attention_forward = attend_with_shape
    modeling.GaudiStarcoder2Attention.__init__ = initialize_with_heads
