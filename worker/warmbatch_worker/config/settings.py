"""What the operator chooses about a worker. Each option is declared here, and the flags are made from these fields.

None means that the model or the device decides.
"""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from warmbatch_worker.config.layer_partition import parse_partition
from warmbatch_worker.options import Option, above_zero, declared_options, finite, fraction, option_name, positive
from warmbatch_worker.request import Request

DeviceName = Literal["auto", "cpu", "cuda", "hpu"]
DtypeName = Literal["auto", "float32", "bfloat16", "float16"]
EngineName = Literal["auto", "planned", "padded", "encoder", "vllm"]
HpuMode = Literal["auto", "graphs", "compile", "lazy", "eager"]
LoadFormat = Literal["auto", "gptq", "inc", "expanded"]
Task = Literal["auto", "generate", "score", "embed", "rerank", "classify"]
ENCODER_TASKS = {"embed": "embeddings", "rerank": "a cross-encoder's scores", "classify": "a classifier's labels"}
CacheDtype = Literal["auto", "fp8"]
Strategy = Literal["deepspeed", "native"]

SPECULATIVE_TOKENS = 5
# A user writes it as one string, and the settings hold its words.
VLLM_ARGS = Option(
    "With --engine vllm: its own flags, in one quoted string.", metavar="'FLAGS'", changes_answers=True, panel="Engine"
)


def _count(help: str, *, changes_answers: bool = False, flags: tuple[str, ...] = ()) -> Option:
    return Option(help, changes_answers=changes_answers, check=positive, metavar="N", flags=flags)


def _words(help: str) -> Option:
    return Option(help, changes_answers=True, check=_check_words, metavar="WORD")


def _check_words(words: tuple[str, ...]) -> None:
    if not all(word.strip() and word.isprintable() for word in words):
        raise ValueError("give a word or a phrase")


@dataclass(frozen=True)
class EngineOptions:
    """The options that are for no engine or device in particular."""

    help_panel = "Engine"

    device: Annotated[DeviceName, Option("auto takes Gaudi or CUDA if there is a card.")] = "auto"
    dtype: Annotated[
        DtypeName, Option("auto takes bfloat16 where the processor multiplies it natively.", changes_answers=True)
    ] = "auto"
    engine: Annotated[
        EngineName, Option("auto takes what `calibrate` chose, or else the device's default.", changes_answers=True)
    ] = "auto"
    max_model_len: Annotated[
        int | None, _count("The context in tokens; the model's own by default.", changes_answers=True)
    ] = None
    max_num_seqs: Annotated[int, _count("The most answers generated at once.")] = 256
    max_num_batched_tokens: Annotated[int | None, _count("The most tokens in a step; by device by default.")] = None
    kv_cache_memory_bytes: Annotated[
        int | None, _count("The KV cache's size in bytes; a share of the free memory by default.")
    ] = None
    gpu_memory_utilization: Annotated[
        float | None,
        Option("The share of memory for the model, a step and the cache.", check=fraction, metavar="FRACTION"),
    ] = None
    kv_cache_dtype: Annotated[
        CacheDtype, Option("fp8 holds twice the tokens of bfloat16, less exactly.", changes_answers=True)
    ] = "auto"
    threads: Annotated[int | None, _count("CPU threads; one per core by default.")] = None
    scratch_dir: Annotated[
        str | None, Option("For Gaudi's constants and recipes, and for FP8; TMPDIR by default.", metavar="DIR")
    ] = None
    static_shapes: Annotated[
        bool | None, Option("Pad to fixed shapes, for graphs; on by default on Gaudi.", changes_answers=True)
    ] = None
    enforce_eager: Annotated[bool, Option("On CUDA, record no graphs.")] = False
    use_triton: Annotated[bool, Option("On CUDA, use the Triton kernels, and not torch's slower operations.")] = True
    speculate: Annotated[
        str | None, Option("Draft tokens ahead, from the row's text or by a small model.", metavar="ngram|MODEL")
    ] = None
    num_speculative_tokens: Annotated[
        int | None, _count(f"The most tokens drafted in a step; {SPECULATIVE_TOKENS} by default.")
    ] = None
    self_check_tolerance: Annotated[
        float | None,
        Option("The difference that a card's self-check accepts; measured by default.", check=above_zero, metavar="X"),
    ] = None


@dataclass(frozen=True)
class ParallelOptions:
    help_panel = "Several devices"

    tensor_parallel: Annotated[
        int,
        _count(
            "Split the model over this many cards, a process each.",
            flags=("--tensor-parallel", "--tensor-parallel-size"),
        ),
    ] = 1
    parallel_strategy: Annotated[Strategy | None, Option("What splits the model; deepspeed by default.")] = None
    enable_expert_parallel: Annotated[bool, Option("Give each of those cards whole experts.")] = False
    data_parallel: Annotated[
        int | None,
        _count(
            "Copies of the model, each on its own cards or cores; one by default, but embeddings fill the cards.",
            flags=("--data-parallel", "--data-parallel-size"),
        ),
    ] = None
    pipeline_parallel: Annotated[
        int,
        _count(
            "Embeddings: split each copy's layers over this many devices.",
            flags=("--pipeline-parallel", "--pipeline-parallel-size"),
        ),
    ] = 1
    layer_partition: Annotated[
        str | None,
        Option(
            "Embeddings: each of those devices' layers; as even as possible by default.",
            check=parse_partition,
            metavar="N,N",
        ),
    ] = None


@dataclass(frozen=True)
class LoadingOptions:
    help_panel = "Model"

    load_format: Annotated[
        LoadFormat,
        Option(
            "How a quantized checkpoint is read. For GPTQ, auto takes inc, or gptq on CUDA. For the others, expanded "
            "gives plain weights on any device, and rounds no activations.",
            changes_answers=True,
        ),
    ] = "auto"
    disk_offload: Annotated[bool, Option("Read the layers that do not fit from disk, slowly.")] = False
    offload_memory_bytes: Annotated[
        int | None, _count("The bytes of weights that stay in memory; a third of what is free by default.")
    ] = None


@dataclass(frozen=True)
class DecodingOptions:
    """The padded engine's options."""

    help_panel = "Padded engine"

    max_input_tokens: Annotated[int | None, _count("The longest prompt.", changes_answers=True)] = None
    max_new_tokens: Annotated[int | None, _count("The longest answer.", changes_answers=True)] = None
    use_kv_cache: Annotated[bool, Option("Without it, every step reads the whole text.", changes_answers=True)] = True
    num_beams: Annotated[int, _count("Beam search. A row's n takes its best beams.", changes_answers=True)] = 1
    length_penalty: Annotated[
        float, Option("Above 0, beams prefer long answers.", changes_answers=True, check=finite)
    ] = 1.0
    penalty_alpha: Annotated[
        float, Option("Above 0, it turns contrastive search on.", changes_answers=True, check=fraction)
    ] = 0.0
    contrastive_top_k: Annotated[
        int | None, _count("How many candidates contrastive search weighs.", changes_answers=True)
    ] = None
    bad_words: Annotated[tuple[str, ...], _words("No answer may hold it.")] = ()
    force_words: Annotated[tuple[str, ...], _words("Beams search for an answer that holds it.")] = ()
    assistant_model: Annotated[
        str | None, Option("A small model that drafts tokens.", changes_answers=True, metavar="NAME")
    ] = None

    @property
    def is_search(self) -> bool:
        return self.num_beams > 1 or self.penalty_alpha > 0


@dataclass(frozen=True)
class GaudiOptions:
    help_panel = "Gaudi"

    hpu_mode: Annotated[
        HpuMode, Option("auto is graphs for the padded engine, and compile for planned.", changes_answers=True)
    ] = "auto"
    bucket_size: Annotated[
        int | None, _count("Read or grow the KV cache in steps of this many tokens.", changes_answers=True)
    ] = None
    bucket_internal: Annotated[
        bool | None, Option("Allocate the KV cache whole, and read it in buckets; on in slots.", changes_answers=True)
    ] = None
    reuse_cache: Annotated[
        bool | None, Option("Keep one KV cache from batch to batch; on in slots.", changes_answers=True)
    ] = None
    reduce_recompile: Annotated[bool, Option("Pad to the bucket on the host.", changes_answers=True)] = False
    limit_hpu_graphs: Annotated[
        bool | None, Option("Record no graph for a prefill; on by default.", changes_answers=True)
    ] = None
    trim_logits: Annotated[
        bool | None, Option("Score only a prompt's last token; on where the model can.", changes_answers=True)
    ] = None
    attn_softmax_bf16: Annotated[bool, Option("Compute attention's softmax in bfloat16.", changes_answers=True)] = False
    use_flash_attention: Annotated[
        bool | None, Option("Use the fused attention kernel; by model by default.", changes_answers=True)
    ] = None
    flash_attention_recompute: Annotated[
        bool | None, Option("Have that kernel use less memory for prompts; by model by default.", changes_answers=True)
    ] = None
    flash_attention_fast_softmax: Annotated[
        bool | None, Option("Use a less exact softmax; on if flash attention is asked for.", changes_answers=True)
    ] = None
    flash_attention_causal_mask: Annotated[
        bool, Option("Use the causal form of that kernel.", changes_answers=True)
    ] = False
    const_serialization: Annotated[bool, Option("Keep graph constants on disk, not in memory.")] = True
    verbose_workers: Annotated[bool, Option("Let every rank log.")] = False

    @property
    def pads_cache_after_prompt(self) -> bool:
        """Whether optimum-habana replaces the prompt's KV cache with a padded copy, and decodes into that."""
        return bool(self.bucket_internal) and not self.reuse_cache


@dataclass(frozen=True, kw_only=True)
class QuantizeSettings:
    """The options of any 8-bit type, with their files read."""

    prompts: tuple[Request, ...] = ()  # Without any, the built-in prompts are used.
    min_agreement: float = 0.8


@dataclass(frozen=True)
class Fp8Settings(QuantizeSettings):
    config: dict[str, Any] = field(default_factory=dict)  # The operator's own settings for Neural Compressor.


@dataclass(frozen=True)
class WorkerSettings(ParallelOptions, EngineOptions):
    task: Task = "auto"  # It has no flag: it is what the rows ask for, where they are known.
    takes_new_weights: bool = False  # It has no flag. With it, whatever would refuse them is refused at the start.
    separate_copies: int = 1  # It has no flag. So many workers like this one share the machine's cores and memory.
    vllm_args: Annotated[tuple[str, ...], VLLM_ARGS] = ()
    loading: LoadingOptions = LoadingOptions()
    decoding: DecodingOptions = DecodingOptions()
    gaudi: GaudiOptions = GaudiOptions()
    fp8: Fp8Settings | None = None
    int8: QuantizeSettings | None = None

    @property
    def quantize(self) -> str | None:
        """The value of the option with that name."""
        if self.fp8:
            return "fp8"
        return "int8" if self.int8 else None

    @property
    def copies(self) -> int:
        """The number of copies of the model. It is one until `on_every_card` has decided otherwise."""
        return self.data_parallel or 1

    @property
    def ranks(self) -> int:
        """The number of processes, each of which has a device."""
        return self.tensor_parallel * self.copies * self.pipeline_parallel

    @property
    def processes(self) -> int:
        """The number of ranks on the machine, those of the other copies included."""
        return self.ranks * self.separate_copies

    @property
    def streams_weights(self) -> bool:
        """Whether some layers are read from disk in every step. FP8 reads them only once, to convert them."""
        return self.loading.disk_offload and not self.fp8

    @property
    def groups(self) -> tuple[Any, ...]:
        """The objects that hold the options: this one, and those inside it."""
        return self, self.loading, self.decoding, self.gaudi


def changed_options(*groups: Any) -> dict[str, Any]:
    """Return the values of the groups' options that differ from their defaults, by name."""
    changed = {}
    for group in groups:
        options = declared_options(group.__class__)
        for each in fields(group):
            value = getattr(group, each.name)
            if each.name in options and value != each.default:
                changed[each.name] = value
    return changed


def given_options(*groups: Any) -> list[str]:
    """Return the names of those options. As in a flag, a switch that is turned off has `no_` before its name."""
    return [f"no_{name}" if value is False else name for name, value in changed_options(*groups).items()]


def spelled(given: str) -> str:
    """Return one of the names from `given_options` as the caller writes it."""
    if given.startswith("no_"):
        return option_name(given.removeprefix("no_"), False)
    return option_name(given)
