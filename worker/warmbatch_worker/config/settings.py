"""What the operator chooses about a worker.

Each is named as its flag. None means that the model or the device decides.
"""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from warmbatch_worker.request import Request

DeviceName = Literal["auto", "cpu", "cuda", "hpu"]
DtypeName = Literal["auto", "float32", "bfloat16", "float16"]
EngineName = Literal["auto", "planned", "padded", "encoder", "vllm"]
HpuMode = Literal["auto", "graphs", "compile", "lazy", "eager"]
LoadFormat = Literal["auto", "gptq", "inc"]
Task = Literal["auto", "generate", "embed", "score"]
CacheDtype = Literal["auto", "fp8"]
Strategy = Literal["deepspeed", "native"]

SPECULATIVE_TOKENS = 5


class _Group:
    def given(self) -> dict[str, Any]:
        """The settings that differ from their default, by flag."""
        changed = (each for each in fields(self) if getattr(self, each.name) != each.default)  # type: ignore[arg-type]
        return {flag_of(each.name, getattr(self, each.name)): getattr(self, each.name) for each in changed}


def flag_of(name: str, value: object = True) -> str:
    return f"--{'no-' * (value is False)}{name.replace('_', '-')}"


@dataclass(frozen=True)
class Decoding(_Group):
    """The padded engine's. All of them can change an answer."""

    max_input_tokens: int | None = None
    max_new_tokens: int | None = None
    use_kv_cache: bool = True
    num_beams: int = 1
    length_penalty: float = 1.0
    penalty_alpha: float = 0.0
    contrastive_top_k: int | None = None
    bad_words: tuple[str, ...] = ()
    force_words: tuple[str, ...] = ()
    assistant_model: str | None = None

    @property
    def is_search(self) -> bool:
        return self.num_beams > 1 or self.penalty_alpha > 0


@dataclass(frozen=True)
class Gaudi(_Group):
    hpu_mode: HpuMode = "auto"
    bucket_size: int | None = None
    bucket_internal: bool = False
    reuse_cache: bool = False
    reduce_recompile: bool = False
    limit_hpu_graphs: bool = False
    trim_logits: bool | None = None
    attn_softmax_bf16: bool = False
    use_flash_attention: bool = False
    flash_attention_recompute: bool = False
    flash_attention_fast_softmax: bool | None = None
    flash_attention_causal_mask: bool = False
    const_serialization: bool = True
    verbose_workers: bool = False

    @property
    def pads_cache_after_prompt(self) -> bool:
        """Whether optimum-habana replaces the prompt's KV cache with a padded copy, and decodes into that."""
        return self.bucket_internal and not self.reuse_cache


@dataclass(frozen=True)
class Loading(_Group):
    load_format: LoadFormat = "auto"
    disk_offload: bool = False
    offload_memory_bytes: int | None = None


@dataclass(frozen=True)
class Fp8:
    config: dict[str, Any] = field(default_factory=dict)  # The operator's own, for Neural Compressor.
    prompts: tuple[Request, ...] = ()  # Without any, ours are used.
    min_agreement: float = 0.8


@dataclass(frozen=True)
class WorkerSettings:
    device: DeviceName = "auto"
    dtype: DtypeName = "auto"
    engine: EngineName = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_dtype: CacheDtype = "auto"
    threads: int | None = None
    scratch_dir: str | None = None
    static_shapes: bool | None = None
    speculate: str | None = None  # "ngram", or a model.
    num_speculative_tokens: int | None = None
    tensor_parallel: int = 1
    parallel_strategy: Strategy | None = None
    enable_expert_parallel: bool = False
    data_parallel: int = 1
    pipeline_parallel: int = 1
    task: Task = "auto"  # No flag: what the rows ask for, where they are known.
    takes_new_weights: bool = False  # No flag: what would refuse them is then refused at the start.
    vllm_args: tuple[str, ...] = ()
    loading: Loading = Loading()
    decoding: Decoding = Decoding()
    gaudi: Gaudi = Gaudi()
    fp8: Fp8 | None = None

    @property
    def ranks(self) -> int:
        """Processes, each with a device."""
        return self.tensor_parallel * self.data_parallel * self.pipeline_parallel

    @property
    def layout(self) -> str:
        """The flags that ask for them."""
        sizes = {name: getattr(self, f"{name}_parallel") for name in ("tensor", "data", "pipeline")}
        return " with ".join(f"--{name}-parallel {size}" for name, size in sizes.items() if size > 1)

    def given_shaping(self) -> dict[str, Any]:
        """By flag: the options that decide how a batch is generated, where they differ from their default."""
        shapes = (
            {} if self.static_shapes is None else {flag_of("static_shapes", self.static_shapes): self.static_shapes}
        )
        return self.decoding.given() | self.gaudi.given() | shapes
