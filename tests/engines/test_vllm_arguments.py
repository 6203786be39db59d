"""What vLLM is told on Gaudi, where it honours less, and which refusals offer it. None of this needs vLLM."""

import pytest

from support.models.decoders import save_model
from warmbatch_worker.checkpoints.source import Models, find_model
from warmbatch_worker.config.settings import Fp8Settings, WorkerSettings
from warmbatch_worker.devices.cpu import Cpu
from warmbatch_worker.engines.vllm.arguments import command_line
from warmbatch_worker.errors import Refused
from warmbatch_worker.startup.resolve import resolve_config, resolve_without_device
from warmbatch_worker.startup.vllm import _with_capped_context


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return Models(find_model(str(save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=131072))))


def test_a_draft_model_and_a_cache_size_are_refused_only_on_gaudi(long_model):
    for models, options, said in [
        (long_model._replace(draft=long_model.main), {"speculate": "small"}, "no draft model; use --speculate ngram"),
        (long_model, {"kv_cache_memory_bytes": 10**9}, "no --kv-cache-memory-bytes on Gaudi"),
    ]:
        settings = WorkerSettings(engine="vllm", **options)
        assert resolve_without_device(models, settings, "cuda").engine == "vllm"
        with pytest.raises(Refused, match=said):
            resolve_without_device(models, settings, "hpu")


@pytest.mark.parametrize(
    ("device", "requested", "passed", "context"),
    [("hpu", None, ["4096"], 4096), ("hpu", 9000, ["9000"], 9000), ("cuda", None, [], 131072)],
)
def test_the_context_is_capped_on_gaudi_for_a_worker_and_a_plan_alike(long_model, device, requested, passed, context):
    settings = WorkerSettings(engine="vllm", max_model_len=requested)
    words = command_line(_with_capped_context(settings, long_model, device), long_model, device)
    assert [word.partition("=")[2] for word in words if word.startswith("--max-model-len")] == passed
    assert resolve_without_device(long_model, settings, device).context == context


def test_a_short_context_is_left_to_vllm(model_folder):
    settings = WorkerSettings(engine="vllm")
    assert _with_capped_context(settings, Models(find_model(str(model_folder))), "hpu").max_model_len is None


@pytest.mark.parametrize(
    ("config", "is_fp8"),
    [
        ({"mode": "QUANTIZE"}, True),
        ({"allowlist": {"types": [], "names": []}, "blocklist": {"types": [], "names": ["lm_head"]}}, True),
        ({"allowlist": {"types": ["VLLMKVCache", "Matmul"]}}, True),
        ({"allowlist": {"types": ["RowParallelLinear"]}}, False),
        ({"blocklist": {"types": ["VLLMKVCache"]}}, False),
        ({"blocklist": {"names": ["[kv]_cache"]}}, False),
        ({"mode": "MEASURE"}, False),
    ],
    ids=str,
)
def test_the_cache_is_fp8_where_neural_compressor_writes_fp8_into_it(long_model, config, is_fp8):
    words = command_line(WorkerSettings(engine="vllm", fp8=Fp8Settings(config)), long_model, "hpu")
    assert ("--quantization=inc" in words, "--kv-cache-dtype=fp8_inc" in words) == (True, is_fp8)


def test_the_operator_has_the_last_word_on_the_cache_and_a_damaged_list_is_refused(long_model):
    settings = WorkerSettings(
        engine="vllm", fp8=Fp8Settings({"mode": "QUANTIZE"}), vllm_args=("--kv-cache-dtype=auto",)
    )
    assert command_line(settings, long_model, "hpu")[-1] == "--kv-cache-dtype=auto"
    with pytest.raises(Refused, match="Cannot read the allowlist or blocklist"):
        command_line(WorkerSettings(engine="vllm", fp8=Fp8Settings({"blocklist": ["a"]})), long_model, "hpu")


@pytest.mark.parametrize(
    ("variant", "options", "cause", "offers_vllm"),
    [
        ("bloom", {"engine": "planned"}, "cannot be replaced", True),
        ("bloom", {"speculate": "ngram"}, "does not support --speculate", True),
        ("gpt2", {"tensor_parallel": 2}, "gpt2", True),
        ("llama", {"tensor_parallel": 4}, "cannot share out the model's 2 heads", True),
        ("llama", {"tensor_parallel": 3}, "cannot share out the model's 4 heads", False),
        ("llama", {"max_model_len": 10**6}, "positions", False),
        ("bloom", {"engine": "planned", "threads": 1}, "cannot be replaced", False),
    ],
)
def test_a_refusal_names_vllm_only_if_that_takes_the_options(tmp_path, variant, options, cause, offers_vllm):
    models = Models(find_model(str(save_model(tmp_path, variant=variant))))
    with pytest.raises(Refused, match=cause) as refusal:
        resolve_config(models, WorkerSettings(**options), Cpu(WorkerSettings(), rank=0))
    assert ("vllm" in str(refusal.value)) == offers_vllm
