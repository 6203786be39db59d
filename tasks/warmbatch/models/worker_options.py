"""The options of a worker as its user writes them, and the settings and models that they stand for."""

import re
import shlex
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, TypeVar

from warmbatch.models.fp8_files import read_calibration_data, read_quant_config
from warmbatch.models.resolve import base_of, locate
from warmbatch_worker.config.settings import (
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


@dataclass(frozen=True)
class WorkerOptions:
    revision: str | None = None
    token: str | None = None
    trust_remote_code: bool = False
    device: DeviceName = "auto"
    dtype: DtypeName = "auto"
    engine: EngineName = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = WorkerSettings.max_num_seqs
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_dtype: CacheDtype = "auto"
    vllm_args: str | None = None
    threads: int | None = None
    scratch_dir: str | None = None
    speculate: str | None = None
    num_speculative_tokens: int | None = None
    static_shapes: bool | None = None
    tensor_parallel: int = 1
    parallel_strategy: Strategy | None = None
    enable_expert_parallel: bool = False
    data_parallel: int = 1
    pipeline_parallel: int = 1
    adapter: list[str] | None = None
    load_format: LoadFormat = "auto"
    inc_weights: str | None = None
    disk_offload: bool = False
    offload_memory_bytes: int | None = None
    quantize: Literal["fp8"] | None = None
    quant_config: str | None = None
    calibration_data: str | None = None
    min_agreement: float | None = None
    max_input_tokens: int | None = None
    max_new_tokens: int | None = None
    use_kv_cache: bool = True
    num_beams: int = 1
    length_penalty: float = 1.0
    penalty_alpha: float = 0.0
    contrastive_top_k: int | None = None
    bad_words: list[str] | None = None
    force_words: list[str] | None = None
    assistant_model: str | None = None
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
