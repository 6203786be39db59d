"""Judges the weights that a checkpoint has and the loaded model has no place for. Transformers just drops them."""

import logging
import re
from collections.abc import Iterable
from typing import Any

from warmbatch_worker.checkpoints.quantized.description import is_gptq
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_set_to

log = logging.getLogger(__name__)

_HEAD_CLASS = re.compile(r"Classification|ForQuestionAnswering|ForMultipleChoice|ForRanking|RewardModel")
# Older versions of transformers saved these, which are computed and not learned.
_BUFFER = re.compile(r"(^|\.)(inv_freq|position_ids|token_type_ids|masked_bias|causal_mask|(attn|attention)\.bias)$")
# What an encoder was pretrained with, and its vectors do not pass through.
_PRETRAINING_HEAD = re.compile(r"^(\w+\.)?(cls|head|lm_head|pooler|vocab_transform|vocab_layer_norm|vocab_projector)\.")
# Heads beside the one that generates: for a value, for further tokens, or for a choice.
_SIDE_HEAD = re.compile(r"^(model\.)?(v_head|value_head|mtp\w*|multiple_choice_head)\.")
_SCALE = re.compile(r"\.(weight_scale|weight_scale_inv|input_scale)$")
_LAYER = re.compile(r"^model\.layers\.(\d+)\.")


def check_has_no_head(name: str, config: Any) -> None:
    """Refuse a classifier from its configuration, before its weights are downloaded."""
    if kind := next(filter(_HEAD_CLASS.search, config.architectures or []), None):
        raise Refused(
            f"{name} is a classifier or cross-encoder ({kind}), and its head would be dropped; use a model that was "
            "trained to embed or to generate text, or for a sequence classifier --classify or --rerank."
        )


def check_unused(name: str, config: Any, unused: Iterable[str], *, is_encoder: bool = False) -> None:
    """Refuse weights that the answers would depend on, and mention those that serve another purpose."""
    learned = sorted(key for key in unused if not _BUFFER.search(key))
    if is_encoder:
        learned = [key for key in learned if not _PRETRAINING_HEAD.match(key)]
    if scale := next(filter(_SCALE.search, learned), None):
        raise Refused(
            f"{name} has the scales {scale}, but no `quantization_config` in its config.json says how to apply them; "
            f"use the unquantized model, or {option_set_to('engine', 'vllm')} if vLLM reads this one."
        )
    if needed := next((key for key in learned if not _serves_another_purpose(key, config, is_encoder)), None):
        raise Refused(
            f"{name} has the weights {needed}, which its {config.model_type} model has no place for and would drop; "
            "check that its config.json belongs to them, and that it is no classifier or cross-encoder."
        )
    if learned:
        log.warning(f"{name} has weights that play no part in its answers, such as {learned[0]}.")


def _serves_another_purpose(key: str, config: Any, is_encoder: bool) -> bool:
    if is_encoder:
        return key.startswith("decoder.")  # The checkpoint is a whole T5.
    if is_gptq(config) and key.endswith(".bias"):  # AutoGPTQ saved zeros for every layer.
        return True
    # DeepSeek and GLM keep the layers that predict further tokens after the others.
    layer = _LAYER.match(key)
    predicts_further = bool(getattr(config, "num_nextn_predict_layers", 0))
    if layer and predicts_further and int(layer[1]) >= config.num_hidden_layers:
        return True
    return bool(_SIDE_HEAD.match(key))
