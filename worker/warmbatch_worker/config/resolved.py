"""What a worker is going to be, settled before any weight is read. Every rank gets the same one."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from warmbatch_worker.checkpoints.embedding_layout import EmbeddingLayout
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.loading.source import Models
from warmbatch_worker.startup_cache import digest_of

Route = Literal["plain", "offload", "gptq", "inc", "inc-folder", "deepspeed", "native", "experts", "encoder"]


class Adaptation(NamedTuple):
    """How a PEFT adapter acts: through the weights, learned embeddings, a learned KV prefix, or layers of its own."""

    style: Literal["none", "merged", "embeddings", "prefix", "layers"] = "none"
    length: int = 0  # Of the embeddings or the prefix.


@dataclass(frozen=True)
class ResolvedConfig:
    models: Models
    settings: WorkerSettings
    engine: str
    dtype: str
    context: int
    route: Route
    adaptation: Adaptation
    weight_bytes: int = 0  # On each device, with working memory.
    original_fits: bool = True  # Without FP8.
    embedding: EmbeddingLayout | None = None

    @property
    def ranks(self) -> int:
        return self.settings.ranks

    @property
    def head_shares(self) -> int:
        """The ranks that attention, and so the cache, is split over."""
        return 1 if self.route == "experts" else self.ranks

    @property
    def is_four_bit(self) -> bool:
        return self.route in ("gptq", "inc", "inc-folder")

    @property
    def virtual_tokens(self) -> int:
        """Put before every prompt. In the padded engine, PEFT puts a prefix into the cache itself."""
        return 0 if (self.engine, self.adaptation.style) == ("padded", "prefix") else self.adaptation.length

    @property
    def keeps_layers(self) -> bool:
        """Whether some layers are a library's or hooked by one, so that ours cannot take their place."""
        has_own = self.route in ("offload", "gptq", "deepspeed", "native", "experts")
        return has_own or bool(self.settings.fp8) or self.adaptation.style in ("prefix", "layers")

    def variant(self, fp8_key: str | None = None) -> str:
        """Names all that changes every row's answer, beyond the model, the dtype and the engine."""
        models = self.models
        given = self.settings.decoding.given() | (
            {"--assistant-model": models.assistant.version} if models.assistant else {}
        )
        parts = {
            "fp8": fp8_key and fp8_key[-8:],
            "decoding": given and digest_of(given)[:8],
            "adapter": models.adapter and models.adapter.version[:8],
            "4-bit": models.inc_weights.version[:8] if models.inc_weights else self.is_four_bit and self.route,
            "cache": self.settings.kv_cache_dtype == "fp8" and "fp8",
        }
        return ", ".join(f"{name} {value}" for name, value in parts.items() if value)
