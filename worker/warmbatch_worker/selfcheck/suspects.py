"""The features that may be behind a failed self-check, and the options that turn each of them off."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

from warmbatch_worker.architectures.table import why_not_planned
from warmbatch_worker.config import rules
from warmbatch_worker.config.capabilities import FEATURES, wanted_features, wanted_options
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import WorkerSettings, changed_options, given_options
from warmbatch_worker.config.validation import check_conflicts, check_settings
from warmbatch_worker.engines.padded.gaudi_options import options_in_use
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name, option_set_to
from warmbatch_worker.selfcheck.verdict import Symptom


@dataclass(frozen=True, kw_only=True)
class FailedWorker:
    """What is known of the worker whose check failed."""

    resolved: ResolvedConfig
    config: Any  # The model's.
    mode: str  # Gaudi's, or "" on another device.
    has_drafted: bool  # Whether any row of the check had tokens drafted.

    @property
    def settings(self) -> WorkerSettings:
        return self.resolved.settings

    def uses(self, gaudi_option: str) -> bool:
        """Return whether one of optimum-habana's options is on, given or by default."""
        return self.resolved.uses_optimum_habana and gaudi_option in options_in_use(self.config, self.resolved)


@dataclass(frozen=True)
class Suspect:
    feature: str
    is_on: Callable[[FailedWorker], object]
    off: dict[str, Any]  # The options that turn it off.
    symptoms: tuple[Symptom, ...]  # Those that it is known or likely to cause.


@dataclass(frozen=True)
class Remedy:
    feature: str
    advice: str
    settings: WorkerSettings  # What the worker's settings become if the advice is followed.


def _gaudi_option(name: str, feature: str, *symptoms: Symptom) -> Suspect:
    return Suspect(feature, lambda worker: worker.uses(name), {name: False}, symptoms)


_START = Symptom.FROM_THE_START
_CACHE = (Symptom.LATER_TOKENS, Symptom.LATER_BATCHES)
_GRAPHS = (*_CACHE, _START, Symptom.FULL_BATCH, Symptom.NOT_FINITE)
_PRECISION = (_START, Symptom.NOT_FINITE)
_SMALL_BATCH = 16

# Of two suspects that can cause a symptom, the earlier is the likelier: the narrow before the broad.
SUSPECTS = (
    Suspect(
        "float16, which overflows in some models",
        lambda worker: worker.resolved.dtype == "float16",
        {"dtype": "float32"},
        (Symptom.NOT_FINITE,),
    ),
    Suspect(
        "the FP8 cache",
        lambda worker: worker.settings.kv_cache_dtype == "fp8",
        {"kv_cache_dtype": "auto"},
        (Symptom.LATER_TOKENS, *_PRECISION),
    ),
    Suspect(
        "speculative decoding",
        lambda worker: worker.settings.speculate and worker.has_drafted,
        {"speculate": None},
        _CACHE,
    ),
    Suspect("the assistant", lambda worker: worker.resolved.models.assistant, {"assistant_model": None}, _CACHE),
    _gaudi_option("reuse_cache", "the reused KV cache", *_CACHE),
    _gaudi_option("bucket_internal", "the KV cache's internal buckets", *_CACHE),
    Suspect(
        "the KV cache's buckets",
        lambda worker: worker.settings.gaudi.bucket_size,
        {"bucket_size": None},
        (Symptom.LATER_TOKENS,),
    ),
    _gaudi_option("flash_attention_causal_mask", "the causal form of fused attention", _START),
    _gaudi_option("attn_softmax_bf16", "the softmax in bfloat16", *_PRECISION),
    _gaudi_option("use_flash_attention", "fused attention", *_PRECISION),
    Suspect(
        "the planned engine's fused kernels",
        lambda worker: (
            worker.mode
            and worker.resolved.engine == "planned"
            and worker.settings.gaudi.use_flash_attention is not False
        ),
        {"use_flash_attention": False},
        (Symptom.LATER_TOKENS, *_PRECISION),
    ),
    Suspect(
        "the size of the batch",
        lambda worker: worker.settings.max_num_seqs > _SMALL_BATCH,
        {"max_num_seqs": _SMALL_BATCH},
        (Symptom.FULL_BATCH,),
    ),
    Suspect(
        "HPU graphs", lambda worker: worker.mode == "graphs", {"hpu_mode": "lazy", "limit_hpu_graphs": None}, _GRAPHS
    ),
    Suspect("compilation", lambda worker: worker.mode == "compile", {"hpu_mode": "eager"}, _GRAPHS),
    Suspect(
        "static shapes and their graphs",
        lambda worker: worker.settings.static_shapes and not worker.mode,
        {"static_shapes": None},
        _GRAPHS,
    ),
    _gaudi_option("trim_logits", "the trimmed logits", _START),
    Suspect("FP8", lambda worker: worker.settings.fp8, {"fp8": None}, _PRECISION),
    Suspect("int8", lambda worker: worker.settings.int8, {"int8": None}, (*_PRECISION, *_START)),
    Suspect(
        "the checkpoint's 8-bit products",
        lambda worker: worker.resolved.rounds_to_8_bits,
        {"load_format": "expanded"},
        (*_PRECISION, *_START),
    ),
    Suspect(
        "the planned engine",
        lambda worker: worker.resolved.engine == "planned",
        {"engine": "padded"},
        tuple(Symptom),
    ),
    Suspect(
        "the padded engine",
        lambda worker: worker.resolved.engine == "padded" and not why_not_planned(worker.config),
        {"engine": "planned"},
        tuple(Symptom),
    ),
    Suspect(
        "the KV cache",
        lambda worker: worker.resolved.engine == "padded" and worker.settings.decoding.use_kv_cache,
        {"use_kv_cache": False},
        _CACHE,
    ),
    Suspect(
        "the split over several devices",
        lambda worker: worker.settings.ranks > 1 and worker.resolved.embedding,
        {"data_parallel": 1, "pipeline_parallel": 1, "layer_partition": None},
        tuple(Symptom),
    ),
    Suspect("16-bit arithmetic", lambda worker: worker.resolved.dtype != "float32", {"dtype": "float32"}, _PRECISION),
)


def remedies_for(worker: FailedWorker, symptom: Symptom) -> list[Remedy]:
    """Return a remedy for each feature that is on and that the worker can do without, likeliest first."""
    suspects = sorted((each for each in SUSPECTS if each.is_on(worker)), key=lambda each: symptom not in each.symptoms)
    remedies = []
    for suspect in suspects:
        settings = _without_orphans(_with_options(worker.settings, suspect.off), worker.resolved)
        if _would_start(settings, worker.resolved) and (advice := _advice(worker.settings, settings)):
            remedies.append(Remedy(suspect.feature, advice, settings))
    return remedies


def _with_options(settings: WorkerSettings, options: dict[str, Any]) -> WorkerSettings:
    def changed(group: Any) -> Any:
        return replace(group, **{each.name: options[each.name] for each in fields(group) if each.name in options})

    inner = {name: changed(getattr(settings, name)) for name in ("loading", "decoding", "gaudi")}
    outer: WorkerSettings = changed(settings)
    return replace(outer, **inner)


def _without_orphans(settings: WorkerSettings, resolved: ResolvedConfig) -> WorkerSettings:
    """Return the settings without the options that need what was turned off, or that the engine does not have."""
    engine = _engine_of(settings, resolved)
    given = given_options(*settings.groups)
    orphans = {rule.option for rule in rules.NEEDS if rule.option in given and not rule.is_met(settings)}
    wanted = wanted_options(settings, resolved.models)
    orphans |= {name for name in given if name in wanted and resolved.device not in wanted[name].devices(engine)}
    if not orphans:
        return settings
    defaults = {each.name: each.default for group in settings.groups for each in fields(group)}
    names = (name.removeprefix("no_") for name in orphans)
    return _without_orphans(_with_options(settings, {name: defaults[name] for name in names}), resolved)


def _would_start(settings: WorkerSettings, resolved: ResolvedConfig) -> bool:
    engine = _engine_of(settings, resolved)
    if resolved.settings.decoding.is_search and not settings.decoding.is_search:
        return False
    try:
        check_settings(settings)
        check_conflicts(replace(resolved, settings=settings, engine=engine), rules.CONFLICTS + rules.DEVICE_CONFLICTS)
    except Refused:
        return False
    features = wanted_features(settings, resolved.models)
    return all(resolved.device in FEATURES[feature].devices(engine) for feature in features)


def _engine_of(settings: WorkerSettings, resolved: ResolvedConfig) -> str:
    return resolved.engine if settings.engine == "auto" else settings.engine


def _advice(old: WorkerSettings, new: WorkerSettings) -> str:
    """Return what an operator must do to get the new settings from the old."""
    before = changed_options(*old.groups)
    after = changed_options(*new.groups)
    added = [option_set_to(name, value) for name, value in after.items() if before.get(name) != value]
    removed = [option_name(name, value) for name, value in before.items() if name not in after]
    if old.fp8 and not new.fp8:
        removed.append(f"{option_name('quantize')} (or QUANT_CONFIG)")
    if old.int8 and not new.int8:
        removed.append(option_name("quantize"))
    parts = (f"{verb} {' and '.join(names)}" for verb, names in (("use", added), ("leave out", removed)) if names)
    return ", and ".join(parts)
