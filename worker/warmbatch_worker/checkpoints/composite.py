"""Takes the text model out of a checkpoint that also has parts for images or sound."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import transformers

from warmbatch_worker.architectures.table import architecture_of
from warmbatch_worker.architectures.vision_support import VisionSupport
from warmbatch_worker.checkpoints.quantized.description import is_gptq, quantization_of

# Turns the names of the text model's weights into its own. Transformers has saved them in both of these ways.
_KEY_MAPPING = {r"^language_model\.": "", r"^model\.(?:language|text)_model\.": "model."}
_IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
# In transformers 4, the text model's own configuration says whether the embeddings are tied.
_VERSIONED_FIELDS = ("torch_dtype",) if _IS_TRANSFORMERS_4 else ("dtype", "tie_word_embeddings")
_ROPE = "rope_scaling" if _IS_TRANSFORMERS_4 else "rope_parameters"
_OTHER_PART = re.compile(
    r"^(model\.)?(vision_tower|vision_model|visual|multi_modal_projector|connector|embed_vision|audio_tower|embed_audio)\."
)


class ImageLayout(NamedTuple):
    """How a text model takes the features of images. Its configuration carries this."""

    depth: int  # One set replaces the embeddings, and each further one is added after a layer.
    rotary_axes: list[int]  # Which of time, row and column rotates each element of a head, if it has the three.


def has_text_model(config: Any) -> bool:
    """Return whether a configuration is a composite one whose text model we load."""
    return architecture_of(config).has_text_model and not is_gptq(config)


def text_config_of(config: Any) -> Any:
    """Return the text model's configuration. Where the whole model's sets the fields below, its values win."""
    architecture = architecture_of(config)
    text = copy.deepcopy(config.text_config)
    if architecture.text_type:
        text = _retyped(text, architecture.text_type)
    if architecture.vision:
        text.image_layout = list(_image_layout(config, architecture.vision))
    if quantization := quantization_of(config) or quantization_of(config.text_config):
        text.quantization_config = quantization
    for name in ("name_or_path", "eos_token_id", *_VERSIONED_FIELDS):
        if (value := getattr(config, name, None)) is not None:
            setattr(text, name, value)
    return text


def image_layout_of(text_config: Any) -> ImageLayout | None:
    fields = getattr(text_config, "image_layout", None)
    return ImageLayout(*fields) if fields else None


def _retyped(text_config: Any, model_type: str) -> Any:
    """Return the configuration as that of a type with one rotary axis. In text, all three axes are the same."""
    known = transformers.AutoConfig.for_model(model_type).to_dict().keys() - {"model_type"} | {"head_dim"}
    fields = {name: value for name, value in text_config.to_dict().items() if name in known}
    if rope := fields.get(_ROPE):
        fields[_ROPE] = {name: value for name, value in rope.items() if not name.startswith("mrope")}
    return transformers.AutoConfig.for_model(model_type, **fields)


def _image_layout(config: Any, vision: VisionSupport) -> ImageLayout:
    depth = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
    if not vision.three_axes:
        return ImageLayout(depth, [])
    sections = getattr(config.text_config, _ROPE)["mrope_section"]
    if vision.three_axes == "sections":
        axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
    else:  # The axes take turns. Once the rows and the columns have their number, the rest goes to time.
        axes = [at % 3 if at < 3 * sections[at % 3] else 0 for at in range(sum(sections))]
    return ImageLayout(depth, axes * 2)  # Both halves of a head have the same frequencies.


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
