"""The rows of the model types that have a text model among other parts. Its own type's row says how that runs."""

from warmbatch_worker.architectures.row import Architecture, GaudiSupport

COMPOSITES: dict[str, Architecture] = {
    "gemma3": Architecture(has_text_model=True, gaudi=GaudiSupport(static_shapes=True)),
    **dict.fromkeys(("llama4", "mistral3", "qwen3_5", "qwen3_5_moe"), Architecture(has_text_model=True)),
}
