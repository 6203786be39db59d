"""Workers that would answer differently share no job, under `run` or on the fleet."""

from dataclasses import fields, is_dataclass, replace

import pytest
from msgspec.structs import replace as replace_record

from support.workers import worker_for
from warmbatch.fleet.redis.registry import WorkerGroup
from warmbatch.jobs.create.retry import new_retry
from warmbatch.jobs.records import FORMAT, JobRecord, ModelPin, TokenLimits
from warmbatch.jobs.runner.pinning import adopt_pin, pin_job, read_pin
from warmbatch.storage import keys, records
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.checkpoints.source import Models, ModelSource
from warmbatch_worker.config.fingerprint import pinned_settings, run_digest
from warmbatch_worker.config.settings import DecodingOptions, Fp8Settings, GaudiOptions, LoadingOptions, WorkerSettings
from warmbatch_worker.errors import Refused
from warmbatch_worker.profile import WorkerProfile

MODELS = Models(ModelSource("m", "1"))
PROFILE = WorkerProfile("m", "1", "planned", "float32", "cpu", {}, context=512)
CHANGES_ANSWERS = {
    "kv_cache_dtype": "fp8",
    "static_shapes": True,
    "vllm_args": ("--seed=1",),
    "load_format": "inc",
    "max_input_tokens": 9,
    "max_new_tokens": 9,
    "use_kv_cache": False,
    "num_beams": 2,
    "length_penalty": 2.0,
    "penalty_alpha": 0.5,
    "contrastive_top_k": 2,
    "bad_words": ("a",),
    "force_words": ("a",),
    "hpu_mode": "lazy",
    "bucket_size": 32,
    "trim_logits": False,
    "flash_attention_fast_softmax": False,
    **dict.fromkeys(("bucket_internal", "reuse_cache", "reduce_recompile", "limit_hpu_graphs"), True),
    **dict.fromkeys(("attn_softmax_bf16", "use_flash_attention"), True),
    **dict.fromkeys(("flash_attention_recompute", "flash_attention_causal_mask"), True),
}
HARMLESS = {
    *("device", "threads", "scratch_dir", "task", "takes_new_weights", "self_check_tolerance"),
    *("max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes", "gpu_memory_utilization"),
    *("speculate", "num_speculative_tokens", "enforce_eager", "use_triton"),
    *("tensor_parallel", "parallel_strategy", "enable_expert_parallel", "data_parallel", "pipeline_parallel"),
    *("layer_partition", "separate_copies"),
    *("disk_offload", "offload_memory_bytes", "const_serialization", "verbose_workers"),
}
IN_OTHER_PARTS_OF_THE_PIN = {"dtype", "engine", "max_model_len", "fp8", "int8", "assistant_model"}
GROUPS = {"decoding": DecodingOptions, "gaudi": GaudiOptions, "loading": LoadingOptions}


def settings_with(name, value):
    for group, kind in GROUPS.items():
        if hasattr(kind, name):
            return WorkerSettings(**{group: kind(**{name: value})})
    return WorkerSettings(**{name: value})


def pool_of(profile):
    facts = {name: getattr(profile, name) for name in ("dtype", "engine", "variant", "settings", "context")}
    return WorkerGroup(model="m", revision="main", model_version=profile.version, format=FORMAT, **facts)


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path / "store")


@pytest.fixture
def job():
    names = {"input_name": "in", "model": "m", "model_version": ""}
    return JobRecord(FORMAT, records.new_id(1), created_at=1, seed=0, shard_rows=1, limits=TokenLimits(), **names)


def assert_kept_apart(store, job, first, second, named):
    pin_job(store, job, first)
    assert pool_of(first).mismatch(job, read_pin(store, job)) is None
    assert named in pool_of(second).mismatch(job, read_pin(store, job))
    assert pool_of(first).queue("fleet") != pool_of(second).queue("fleet")
    with pytest.raises(Refused, match=named):
        pin_job(store, job, second)


def test_every_setting_is_declared_as_changing_answers_or_not():
    kinds = (WorkerSettings, *GROUPS.values())
    names = [each.name for kind in kinds for each in fields(kind) if not is_dataclass(each.default)]
    assert sorted(names) == sorted([*CHANGES_ANSWERS, *IN_OTHER_PARTS_OF_THE_PIN, *HARMLESS])


@pytest.mark.parametrize("name", CHANGES_ANSWERS)
def test_a_setting_that_changes_answers_parts_runs_and_workers(store, job, name):
    settings = settings_with(name, CHANGES_ANSWERS[name])
    assert run_digest(settings, MODELS) != run_digest(WorkerSettings(), MODELS)
    other = replace(PROFILE, settings=pinned_settings(settings, MODELS))
    assert_kept_apart(store, job, PROFILE, other, name.replace("_", "-"))


def test_a_harmless_setting_parts_neither():
    for name in HARMLESS:
        settings = settings_with(name, 7)
        assert (run_digest(settings, MODELS), pinned_settings(settings, MODELS)) == ("", "")


def test_a_models_own_code_parts_workers():
    trusting = Models(replace(MODELS.main, trust_remote_code=True))
    assert pinned_settings(WorkerSettings(), trusting) == "--trust-remote-code"


def test_real_workers_report_their_settings_and_context(model_folder):
    profile = worker_for(model_folder, max_model_len=100, decoding=DecodingOptions(max_new_tokens=9)).profile
    assert (profile.settings, profile.context) == ("--max-new-tokens=9", 100)


def test_a_retry_may_have_another_context_but_only_one(store, job):
    longer = replace(PROFILE, context=1024)
    assert_kept_apart(store, job, PROFILE, longer, "--max-model-len 512")
    retry = new_retry(store, job, "failed", TokenLimits(), now=2)
    with pytest.raises(Refused, match="--static-shapes"):
        pin_job(store, retry, replace(PROFILE, settings="--static-shapes"))
    assert_kept_apart(store, retry, longer, PROFILE, "--max-model-len 1024")


def test_a_job_that_adopts_a_pin_adopts_its_context(store, job):
    later = replace_record(job, id=records.new_id(2))
    adopt_pin(store, later, pin_job(store, job, PROFILE))
    assert "--max-model-len 512" in pool_of(replace(PROFILE, context=64)).mismatch(later, read_pin(store, later))


def test_a_pin_of_format_4_takes_any_settings(store, job):
    records.create_if_absent(store, keys.pin(job.id), ModelPin("1", "float32", "planned", template_time=1))
    profile = replace(PROFILE, settings="--static-shapes")
    assert pool_of(profile).mismatch(job, read_pin(store, job)) is None
    assert pin_job(store, job, profile).context == 512


def test_a_run_that_format_4_began_is_found_again():
    """The digest is the one that that release made for these settings."""
    settings = WorkerSettings(
        engine="padded",
        kv_cache_dtype="fp8",
        static_shapes=False,
        tensor_parallel=2,
        vllm_args=("--seed=1",),
        loading=LoadingOptions("inc", disk_offload=True),
        decoding=DecodingOptions(num_beams=2, bad_words=("a",), use_kv_cache=False, assistant_model="small"),
        gaudi=GaudiOptions(attn_softmax_bf16=True, verbose_workers=True, const_serialization=False),
        fp8=Fp8Settings({"observer": "maxabs"}),
    )
    assert (
        run_digest(settings, MODELS._replace(assistant=ModelSource("small", "2"))) == "e52da85696b46fda7e79fd83b4251263"
    )
