"""The flags for the model and the engine, which `run`, `worker` and `calibrate` share."""

import math
import re
import shlex
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer
from typer import Option

from warmbatch.cli.flags import options
from warmbatch.cli.flags.groups import spreading
from warmbatch.cli.flags.options import count, fraction
from warmbatch.models.fp8_files import read_calibration_data, read_quant_config
from warmbatch.models.resolve import base_of, locate
from warmbatch_worker.config.settings import (
    SPECULATIVE_TOKENS,
    CacheDtype,
    Decoding,
    DeviceName,
    DtypeName,
    EngineName,
    Fp8,
    Gaudi,
    HpuMode,
    LoadFormat,
    Loading,
    Strategy,
    Task,
    WorkerSettings,
)
from warmbatch_worker.config.validation import check_settings
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.source import ADAPTER, INC_WEIGHTS, MODEL, Kind, Models, in_a_folder

Group = TypeVar("Group")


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
class WorkerFlags:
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

    def settings(self, task: Task = "auto", takes_new_weights: bool = False) -> WorkerSettings:
        decoding = self._group(
            Decoding, bad_words=tuple(self.bad_words or ()), force_words=tuple(self.force_words or ())
        )
        settings = self._group(
            WorkerSettings,
            loading=self._group(Loading),
            decoding=decoding,
            gaudi=self._group(Gaudi),
            fp8=self._fp8(),
            task=task,
            takes_new_weights=takes_new_weights,
            vllm_args=self._vllm_words(),
        )
        check_settings(settings)
        return settings

    @property
    def adapter_names(self) -> list[str]:
        return [name for name in self._adapter_paths() if name]

    def find_models(self, name: str, kind_of_model: Kind = MODEL) -> Models:
        trust, paths = (self.token, self.trust_remote_code), self._adapter_paths()
        if name in self.adapter_names:
            raise Refused(f"{name} names both the model and an adapter; give the adapter another name.")
        named = (self.assistant_model, MODEL), (paths.pop("", None), ADAPTER), (self.inc_weights, INC_WEIGHTS)
        guesser = None if self.speculate == "ngram" else self.speculate, MODEL
        assistant, adapter, inc_weights, draft = (
            None if other is None else locate(other, None, *trust, (kind,)) for other, kind in (*named, guesser)
        )
        main = locate(name, self.revision, *trust, (kind_of_model,) if adapter else (kind_of_model, ADAPTER))
        if main.kind == ADAPTER:
            adapter = in_a_folder(main)
            main = base_of(adapter, self.token)
        for_rows = tuple((key, in_a_folder(locate(paths[key], None, *trust, (ADAPTER,)))) for key in sorted(paths))
        return Models(main, assistant, adapter and in_a_folder(adapter), inc_weights, draft, for_rows)

    def _adapter_paths(self) -> dict[str, str]:
        """By name. The one for all rows has an empty name."""
        paths: dict[str, str] = {}
        for given in self.adapter or []:
            named = None if Path(given).is_dir() else re.fullmatch(r"([\w.-]{1,200})=(.*)", given, re.DOTALL)
            name, path = named.groups() if named else ("", given)
            if name in paths:
                raise Refused(f"Two adapters are for {name or 'all rows'}; give each its own name, as NAME=PATH.")
            paths[name] = path
        return paths

    def _vllm_words(self) -> tuple[str, ...]:
        try:
            return tuple(shlex.split(self.vllm_args or ""))
        except ValueError as error:
            raise Refused(f"Cannot read --vllm-args: {str(error).lower()}; quote it as a shell would.") from None

    def _fp8(self) -> Fp8 | None:
        if not self.quantize and not self.quant_config:
            if self.calibration_data is not None or self.min_agreement is not None:
                raise Refused("--calibration-data and --min-agreement are for FP8; add --quantize fp8.")
            return None
        return Fp8(
            read_quant_config(self.quant_config) if self.quant_config else {},
            () if self.calibration_data is None else read_calibration_data(self.calibration_data),
            Fp8.min_agreement if self.min_agreement is None else self.min_agreement,
        )

    def _group(self, kind: type[Group], **given: Any) -> Group:
        names = (each.name for each in fields(kind) if each.name not in given)  # type: ignore[arg-type]
        return kind(**{name: getattr(self, name) for name in names}, **given)


with_worker_flags = spreading("flags", WorkerFlags)
