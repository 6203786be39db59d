"""What a worker is going to be, settled before any weight is read. Every rank gets the same one."""

from dataclasses import dataclass
from typing import Any, Literal

from warmbatch_worker.architectures.table import planned_support
from warmbatch_worker.checkpoints.embedding_layout import EmbeddingLayout
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.settings import WorkerSettings

# The way in which the weights get into the model.
Loader = Literal["plain", "offload", "gptq", "inc", "inc-folder", "deepspeed", "native", "experts", "encoder"]
_CACHE_TYPES = frozenset({"KVCache", "VLLMKVCache"})  # Neural Compressor's names for a KV cache.


@dataclass(frozen=True)
class Adaptation:
    """How a PEFT adapter acts: through the weights, learned embeddings, a learned KV prefix, or layers of its own."""

    style: Literal["none", "merged", "embeddings", "prefix", "layers"] = "none"
    length: int = 0  # The number of learned embeddings, or of tokens in the prefix.


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig:
    models: Models
    settings: WorkerSettings
    device: str
    engine: str
    dtype: str
    context: int
    loader: Loader
    adaptation: Adaptation = Adaptation()
    runs_own_code: bool = False  # Whether the model's class comes from its repository, and not from transformers.
    quantization: str | None = None  # The checkpoint's `quant_method`, unless it is GPTQ, which has its own loaders.
    keeps_fp8: bool = False  # Whether that checkpoint's FP8 layers stay as they are. All others are expanded.
    keeps_int8: bool = False  # The same for its int8 layers.
    rounds_inputs: bool = False  # Whether its expanded layers still round their inputs.
    weight_bytes: int = 0  # What each device needs for the weights, with working memory.
    original_fits: bool = True  # Whether the model fits on the device without FP8 too.
    embedding: EmbeddingLayout | None = None
    stage_layers: tuple[int, ...] = ()  # For an encoder: how many layers each pipeline stage has.

    @property
    def labels(self) -> tuple[str, ...]:
        """A classifier's labels. Any other model has none."""
        classifier = self.embedding and self.embedding.classifier
        return classifier.labels if classifier else ()

    @property
    def ranks(self) -> int:
        return self.settings.ranks

    @property
    def attention_ranks(self) -> int:
        """The number of ranks that attention, and so the KV cache, is split over."""
        return 1 if self.loader == "experts" else self.ranks

    @property
    def is_four_bit(self) -> bool:
        return self.loader in ("gptq", "inc", "inc-folder")

    @property
    def is_expanded(self) -> bool:
        return self.quantization is not None and not (self.keeps_fp8 or self.keeps_int8)

    @property
    def expands_on_disk(self) -> bool:
        """Whether the expanded weights go to a scratch folder, from which ranks or offloaded layers read them."""
        return self.is_expanded and (self.ranks > 1 or self.loader == "offload")

    @property
    def rounds_to_8_bits(self) -> bool:
        """Whether the checkpoint has any layer's inputs rounded."""
        return self.keeps_fp8 or self.rounds_inputs

    @property
    def uses_optimum_habana(self) -> bool:
        return self.device == "hpu" and self.engine == "padded"

    @property
    def calibrates_cache(self) -> bool:
        """Whether FP8 covers the planned engine's KV cache too. QUANT_CONFIG's lists may leave the cache out."""
        fp8 = self.settings.fp8
        if not fp8 or self.device != "hpu" or self.engine != "planned":
            return False
        allowed, blocked = (
            (fp8.config.get(name) or fp8.config.get(old_name) or {}).get("types") or ()
            for name, old_name in (("allowlist", "whitelist"), ("blocklist", "blacklist"))
        )
        return _CACHE_TYPES.isdisjoint(blocked) and not (allowed and _CACHE_TYPES.isdisjoint(allowed))

    @property
    def has_static_mixtures(self) -> bool:
        """Whether any mixture of experts takes the form whose shapes do not depend on the routing."""
        return self.engine == "planned" and (self.device == "hpu" or bool(self.settings.static_shapes))

    @property
    def virtual_tokens(self) -> int:
        """The number of tokens put before every prompt. The padded engine has PEFT put a prefix into the cache."""
        if self.engine == "padded" and self.adaptation.style == "prefix":
            return 0
        return self.adaptation.length

    @property
    def keeps_layers(self) -> bool:
        """Whether some layers are a library's or hooked by one, so that ours cannot take their place."""
        has_library_layers = self.loader in ("offload", "gptq", "deepspeed", "native", "experts")
        return has_library_layers or bool(self.settings.fp8) or self.adaptation.style in ("prefix", "layers")

    def runs_cpu_kernels(self, config: Any) -> bool:
        """Return whether the planned engine runs the model with this configuration on warmbatch's CPU kernels."""
        needs_torch = self.keeps_layers or self.settings.static_shapes or planned_support(config).keeps_experts
        return (self.device, self.engine) == ("cpu", "planned") and not needs_torch
