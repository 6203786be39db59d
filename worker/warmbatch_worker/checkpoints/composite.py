"""Takes the text model out of a checkpoint that also has parts for images or sound."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from warmbatch_worker.architectures.table import architecture_of

# Turns the names of the text model's weights into its own. Transformers has saved them in both of these ways.
_KEY_MAPPING = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
_IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
# In transformers 4, the text model's own configuration says whether the embeddings are tied.
_VERSIONED_FIELDS = ("torch_dtype",) if _IS_TRANSFORMERS_4 else ("dtype", "tie_word_embeddings")
_OTHER_PART = re.compile(
    r"^(model\.)?(vision_tower|vision_model|visual|multi_modal_projector|embed_vision|audio_tower|embed_audio)\."
)


def has_text_model(config: Any) -> bool:
    """Return whether a configuration is a composite one whose text model we load."""
    return architecture_of(config).has_text_model and not getattr(config, "quantization_config", None)


def text_config_of(config: Any) -> Any:
    """Return the text model's configuration. Where the whole model's sets the fields below, its values win."""
    text = copy.deepcopy(config.text_config)
    for name in ("name_or_path", "eos_token_id", *_VERSIONED_FIELDS):
        if (value := getattr(config, name, None)) is not None:
            setattr(text, name, value)
    return text


@contextmanager
def loading_options(text_config: Any) -> Iterator[dict[str, Any]]:
    """Yield what `from_pretrained` needs to find the text model's weights, for use within the block."""
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(text_config)]
    prefix = model_class.base_model_prefix
    if _IS_TRANSFORMERS_4:  # It would add or remove this prefix, going by the names from before the mapping.
        model_class.base_model_prefix = ""
    try:
        yield {"key_mapping": _KEY_MAPPING}
    finally:
        model_class.base_model_prefix = prefix


def is_of_another_part(key: str) -> bool:
    return bool(_OTHER_PART.match(key))
