"""Reads the parts of a checkpoint that are for images: its processor and its vision encoder."""

from typing import Any

import torch
import transformers
from transformers import AutoModelForImageTextToText, AutoProcessor

from warmbatch_worker.architectures.table import architecture_of
from warmbatch_worker.checkpoints.composite import is_of_another_part
from warmbatch_worker.checkpoints.model import DTYPE, pretrained, read_hf_config, reading
from warmbatch_worker.checkpoints.source import ModelSource
from warmbatch_worker.errors import Refused


def load_image_processor(source: ModelSource) -> Any:
    """Return transformers' processor, which turns an image into pixels and its placeholder into tokens."""
    vision = architecture_of(read_hf_config(source)).vision
    with reading(source, "image processor"):
        processor = pretrained(
            _without_videos(getattr(transformers, vision.processor)) if vision else AutoProcessor, source
        )
    if not hasattr(processor, "image_processor") or not hasattr(processor, "image_token"):
        raise Refused(f"{source.name} has no processor for images; save one beside the weights.")
    return processor


def load_vision_model(source: ModelSource, dtype: torch.dtype) -> Any:
    """Return the composite model without its text model, which is loaded by itself."""
    config = _config_without_layers(source)
    with reading(source, "weights for images"):
        options = {DTYPE: dtype, "config": config, "output_loading_info": True}
        model, report = pretrained(
            AutoModelForImageTextToText, source, weights=True, is_needed=is_of_another_part, **options
        )
    if key := min(filter(is_of_another_part, report["missing_keys"]), default=None):
        raise Refused(f"{source.name} has no weights for {key}; use a whole checkpoint.")
    model.set_input_embeddings(None)
    model.lm_head = None
    return model.eval().requires_grad_(False)


def count_vision_parameters(source: ModelSource) -> int:
    with reading(source, "configuration"), torch.device("meta"):
        skeleton = AutoModelForImageTextToText.from_config(_config_without_layers(source))
    return sum(parameter.numel() for name, parameter in skeleton.named_parameters() if is_of_another_part(name))


def _config_without_layers(source: ModelSource) -> Any:
    config = read_hf_config(source)
    config.text_config.num_hidden_layers = 0
    config.text_config.layer_types = []
    return config


def _without_videos(processor_class: Any) -> Any:
    """Return the class without its part for videos, which would need torchvision."""
    parts = ["image_processor", "tokenizer"]  # Transformers 4 reads the attribute, and 5 calls the method.
    members = {"attributes": parts, "get_attributes": classmethod(lambda _: parts)}
    return type(processor_class.__name__, (processor_class,), members)
