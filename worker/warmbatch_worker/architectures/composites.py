"""The rows of the model types that have a text model among other parts. Its own type's row says how that runs."""

from warmbatch_worker.architectures.row import Architecture, GaudiSupport
from warmbatch_worker.architectures.vision_support import VisionSupport

_STATIC = GaudiSupport(static_shapes=True)
_IDEFICS = VisionSupport(processor="Idefics3Processor")

COMPOSITES: dict[str, Architecture] = {
    "gemma3": Architecture(
        has_text_model=True, vision=VisionSupport(processor="Gemma3Processor", is_bidirectional=True), gaudi=_STATIC
    ),
    "idefics3": Architecture(has_text_model=True, vision=_IDEFICS),
    "llava": Architecture(has_text_model=True, vision=VisionSupport(processor="LlavaProcessor"), gaudi=_STATIC),
    "qwen2_vl": Architecture(
        has_text_model=True,
        text_type="qwen2",
        vision=VisionSupport(processor="Qwen2VLProcessor", three_axes="sections"),
        gaudi=_STATIC,
    ),
    "qwen2_5_vl": Architecture(
        has_text_model=True,
        text_type="qwen2",
        vision=VisionSupport(processor="Qwen2_5_VLProcessor", three_axes="sections"),
    ),
    "qwen3_vl": Architecture(
        has_text_model=True,
        text_type="qwen3",
        vision=VisionSupport(processor="Qwen3VLProcessor", three_axes="interleaved"),
    ),
    "smolvlm": Architecture(has_text_model=True, vision=_IDEFICS),  # Its own processor adds only videos to that one.
    **dict.fromkeys(("gemma4", "llama4", "mistral3", "qwen3_5", "qwen3_5_moe"), Architecture(has_text_model=True)),
}
