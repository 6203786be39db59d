"""The row that describes a model type, and its parts for generating text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from warmbatch_worker.architectures.encoder_support import EncoderSupport
from warmbatch_worker.architectures.vision_support import VisionSupport


@dataclass(frozen=True, kw_only=True)
class PlannedSupport:
    """How the planned engine runs a model type."""

    is_listed: bool = True  # Otherwise the model must pass a trial, and no part is replaced because of its name.
    min_transformers: int = 4  # The first major version in which its attention can be replaced.
    fused: bool = False  # It has Llama's layout, so the CPU's fused kernels can run it.
    # Its attention projects, may normalize each head, and rotates as Llama's does, so Triton's kernels can do all that.
    llama_attention: bool = False
    mixture_of_experts: bool = False
    gated_mlp: bool = True
    norm_offset: float = 0.0  # What its RMS norms add to their weights.
    caps_attention_scores: bool = False
    divides_logits: bool = False  # By `logits_scaling` in its configuration.
    multiplies_logits: bool = False  # By `logit_scale`.
    float32_softmax: bool = False  # Its scores are too large for the fast softmax of Gaudi's fused attention.
    scale_in_config: bool = False  # The attention module has no `scaling`, and GPT-2's switches decide it.

    @property
    def keeps_experts(self) -> bool:
        """Whether it is a mixture that we cannot read, so that transformers' own code must run the experts."""
        return self.mixture_of_experts and not self.is_listed


@dataclass(frozen=True, kw_only=True)
class DeepSpeedSupport:
    """How DeepSpeed splits a model type over several ranks."""

    summed: tuple[str, ...]  # The injection policy: the parts of a layer whose results are summed over the ranks.
    reads_checkpoint: bool = False  # Each rank can read only its own share, if DeepSpeed knows all its modules.
    checkpoint_of_base_model: bool = False  # Its checkpoints name the weights without the base model's prefix.
    unsplittable: Callable[[Any], str | None] = lambda config: None  # Describes a configuration that cannot be split.


@dataclass(frozen=True, kw_only=True)
class GaudiSupport:
    """What optimum-habana can do with a model type, beyond what the signature of its `forward` shows."""

    static_shapes: bool = False  # Without them, every token has a new shape, which the card must compile.
    # It runs in the padded engine's slots, with fused attention by default. It needs Llama's names and cache modules.
    slots: bool = False
    trim_logits: bool = False
    reuse_cache: bool = False
    prefix_tuning: bool = False
    assisted_decoding: bool = False
    native_tensor_parallel: bool = False
    scoped_all_reduce: bool = False  # Its version of the model asks DeepSpeed for each sum itself.
    compiled_module: str = "model"
    ignores_sliding_window: bool = False  # Its answers are right only in a context that the window covers.
    # It hands the experts to a kernel without calling them, so Neural Compressor never measures them.
    experts_without_fp8: bool = False
    ignores_fast_softmax: bool = False  # Its `forward` takes that argument, and never reads it.
    decodes_wrongly: bool = False  # From the second token on, its answers are not those of transformers.


@dataclass(frozen=True, kw_only=True)
class Architecture:
    planned: PlannedSupport | None = None
    deepspeed: DeepSpeedSupport | None = None
    native_tensor_parallel: bool = False  # It has Llama's names, and counts its heads from the size of a projection.
    gaudi: GaudiSupport = GaudiSupport()
    encoder: EncoderSupport | None = None
    has_text_model: bool = False  # It has parts for images too, and its `text_config` alone gives its answers to text.
    text_type: str | None = None  # The type that its text model runs as, if its own has no causal class.
    vision: VisionSupport | None = None
    misreads_padding: bool = False  # Padding changes its answers, so the padded engine runs one row at a time.
    ignores_remote_code: bool = False  # Its repositories have code from before transformers knew it.

    @property
    def is_mixture(self) -> bool:
        """Whether it is a mixture of experts that the planned engine runs."""
        return self.planned is not None and self.planned.mixture_of_experts
