"""The flags for the model and the engine, which `run`, `worker` and `calibrate` share."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import typer
from typer import Option

from warmbatch.cli.flags import options
from warmbatch.cli.flags.groups import spreading
from warmbatch.cli.flags.options import count, fraction
from warmbatch.models.worker_options import WorkerOptions
from warmbatch_worker.config.settings import (
    SPECULATIVE_TOKENS,
    CacheDtype,
    DeviceName,
    DtypeName,
    EngineName,
    Fp8,
    HpuMode,
    LoadFormat,
    Strategy,
    WorkerSettings,
)


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise typer.BadParameter("give a finite number")
    return value


def _words(help: str) -> Any:
    def check(words: list[str] | None) -> list[str] | None:
        if not all(word.strip() and word.isprintable() for word in words or []):
            raise typer.BadParameter("give a word or a phrase")
        return words

    return Option(callback=check, metavar="WORD", help=f"{help} Repeat it for more.")


def _switch(flag: str, help: str) -> Any:
    return Option(flag, help=f"Gaudi: {help}")


@dataclass(frozen=True)
class _Flags(WorkerOptions):
    revision: options.Revision = None
    token: options.Token = None
    trust_remote_code: options.TrustRemoteCode = False

    device: Annotated[DeviceName, Option(help="auto takes Gaudi or CUDA if there is a card.")] = "auto"
    dtype: Annotated[DtypeName, Option(help="auto takes bfloat16 where the processor multiplies it natively.")] = "auto"
    engine: Annotated[EngineName, Option(help="auto takes planned where it can, and says why not.")] = "auto"
    max_model_len: Annotated[int | None, count("The context in tokens; the model's own by default.")] = None
    max_num_seqs: Annotated[int, count("The most answers generated at once.")] = WorkerSettings.max_num_seqs
    max_num_batched_tokens: Annotated[int | None, count("The most tokens in a step; by device by default.")] = None
    kv_cache_memory_bytes: Annotated[int | None, count("The KV cache's size; a share of free memory by default.")] = (
        None
    )
    gpu_memory_utilization: Annotated[
        float | None,
        Option(callback=fraction, metavar="FRACTION", help="The share of memory for the model, a step and the cache."),
    ] = None
    kv_cache_dtype: Annotated[CacheDtype, Option(help="fp8 holds twice the tokens of bfloat16, less exactly.")] = "auto"
    vllm_args: Annotated[
        str | None, Option(metavar="'FLAGS'", help="With --engine vllm: its own flags, in one quoted string.")
    ] = None
    threads: Annotated[int | None, count("CPU threads; one per core by default.")] = None
    scratch_dir: Annotated[
        str | None, Option(metavar="DIR", help="For constants, recipes and FP8; TMPDIR by default.")
    ] = None

    speculate: Annotated[
        str | None, Option(metavar="ngram|MODEL", help="Guess tokens ahead, from the row's text or by a small model.")
    ] = None
    num_speculative_tokens: Annotated[
        int | None, count(f"The most guesses a step; {SPECULATIVE_TOKENS} by default.")
    ] = None

    static_shapes: Annotated[bool | None, Option(help="Pad to fixed shapes, for graphs; on by default on Gaudi.")] = (
        None
    )
    tensor_parallel: Annotated[
        int,
        count("Split the model over this many cards, a process each.", "--tensor-parallel", "--tensor-parallel-size"),
    ] = 1
    parallel_strategy: Annotated[Strategy | None, Option(help="What splits it; deepspeed by default.")] = None
    enable_expert_parallel: Annotated[
        bool, Option("--enable-expert-parallel", help="Give each of those cards whole experts.")
    ] = False

    data_parallel: Annotated[
        int,
        count("Embeddings: copies of the model, each on its own devices.", "--data-parallel", "--data-parallel-size"),
    ] = 1
    pipeline_parallel: Annotated[
        int,
        count(
            "Embeddings: split each copy's layers over this many devices.",
            "--pipeline-parallel",
            "--pipeline-parallel-size",
        ),
    ] = 1

    adapter: Annotated[
        list[str] | None,
        options.repeated(
            "[NAME=]PATH", "A PEFT adapter of --model: for all rows, or for those whose `model` is NAME. Repeat those."
        ),
    ] = None
    load_format: Annotated[LoadFormat, Option(help="What reads a GPTQ model; auto takes inc, or gptq on CUDA.")] = (
        "auto"
    )
    inc_weights: Annotated[
        str | None, Option(metavar="DIR", help="4-bit weights that Neural Compressor saved for --model.")
    ] = None
    disk_offload: Annotated[
        bool, Option("--disk-offload", help="Read the layers that do not fit from disk, slowly.")
    ] = False
    offload_memory_bytes: Annotated[int | None, count("The weights that stay in memory; a third of it by default.")] = (
        None
    )

    quantize: Annotated[Literal["fp8"] | None, Option(help="Calibrate once, and serve in FP8.")] = None
    quant_config: Annotated[
        str | None, Option(metavar="FILE", envvar="QUANT_CONFIG", help="Neural Compressor's JSON; it turns FP8 on.")
    ] = None
    calibration_data: Annotated[str | None, Option(metavar="FILE", help="A Batch file to calibrate FP8 on.")] = None
    min_agreement: Annotated[
        float | None,
        Option(callback=fraction, metavar="FRACTION", help=f"Refuse FP8 below this; {Fp8.min_agreement} by default."),
    ] = None

    max_input_tokens: Annotated[int | None, count("Padded: the longest prompt.")] = None
    max_new_tokens: Annotated[int | None, count("Padded: the longest answer.")] = None
    use_kv_cache: Annotated[bool, Option(help="Padded: without it, every step reads the whole text.")] = True
    num_beams: Annotated[int, count("Padded: beam search. A row's n takes its best beams.")] = 1
    length_penalty: Annotated[float, Option(callback=_finite, help="Padded: above 0, beams prefer long answers.")] = 1.0
    penalty_alpha: Annotated[float, Option(callback=fraction, help="Padded: above 0, contrastive search.")] = 0.0
    contrastive_top_k: Annotated[int | None, count("Padded: the candidates of contrastive search.")] = None
    bad_words: Annotated[list[str] | None, _words("Padded: no answer may hold it.")] = None
    force_words: Annotated[list[str] | None, _words("Padded: beams search for an answer that holds it.")] = None
    assistant_model: Annotated[str | None, Option(metavar="NAME", help="Padded: a small model that drafts.")] = None

    hpu_mode: Annotated[HpuMode, Option(help="Gaudi: auto is graphs for padded, compile for planned.")] = "auto"
    bucket_size: Annotated[int | None, count("Gaudi: grow the cache in steps of this many tokens.")] = None
    bucket_internal: Annotated[bool, _switch("--bucket-internal", "allocate the cache whole, read it in buckets.")] = (
        False
    )
    reuse_cache: Annotated[bool, _switch("--reuse-cache", "keep one cache from batch to batch.")] = False
    reduce_recompile: Annotated[bool, _switch("--reduce-recompile", "pad to the bucket on the host.")] = False
    limit_hpu_graphs: Annotated[bool, _switch("--limit-hpu-graphs", "no graph for a batch's first token.")] = False
    trim_logits: Annotated[bool | None, Option(help="Gaudi: score only a prompt's end; on where the model can.")] = None
    attn_softmax_bf16: Annotated[bool, _switch("--attn-softmax-bf16", "attention's softmax in bfloat16.")] = False
    use_flash_attention: Annotated[bool, _switch("--use-flash-attention", "the fused attention kernel.")] = False
    flash_attention_recompute: Annotated[bool, _switch("--flash-attention-recompute", "less memory for prompts.")] = (
        False
    )
    flash_attention_fast_softmax: Annotated[bool | None, Option(help="Gaudi: less exact; on with flash attention.")] = (
        None
    )
    flash_attention_causal_mask: Annotated[bool, _switch("--flash-attention-causal-mask", "a causal kernel.")] = False
    const_serialization: Annotated[bool, Option(help="Gaudi: keep graph constants on disk, not in memory.")] = True
    verbose_workers: Annotated[bool, _switch("--verbose-workers", "let every rank log.")] = False


with_worker_flags = spreading("flags", _Flags)
