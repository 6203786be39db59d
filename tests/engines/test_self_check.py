"""The self-check passes sound workers of every kind, refuses those with a planted fault, and leaves no trace."""

import pytest
import torch

from support import faults
from support.batches import completion
from support.models.adapters import save_adapter, save_four_bit, save_loras
from support.models.decoders import save_model
from support.models.encoders import save_encoder
from support.workers import request, worker_for
from warmbatch_worker.config.settings import DecodingOptions, Fp8Settings, LoadingOptions
from warmbatch_worker.devices.base import Device
from warmbatch_worker.devices.cpu import Cpu
from warmbatch_worker.engines.encoder.attention import PackAttention
from warmbatch_worker.engines.padded.generator import HfGenerator
from warmbatch_worker.engines.planned.engine import PlannedEngine
from warmbatch_worker.engines.planned.hf_model import HfModel
from warmbatch_worker.engines.planned.lora import LoraHooks
from warmbatch_worker.engines.planned.speculation import speculator
from warmbatch_worker.errors import WrongAnswers
from warmbatch_worker.loading.quantization.calibration import run_to_end


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def torch_backend(monkeypatch):
    """Give the planned engine the back end that it has on CUDA."""
    monkeypatch.setattr(Cpu, "planned_backend", Device.planned_backend)


def checked(folder, **settings):
    return worker_for(folder, always_check=True, **settings)


def assert_passes_easily(worker):
    check = worker.profile.self_check
    assert check.positions >= 6
    assert check.difference < check.tolerance / 2, check


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama", {}),
        ("llama", {"dtype": "bfloat16"}),
        ("llama", {"kv_cache_dtype": "fp8"}),
        ("llama", {"fp8": Fp8Settings(min_agreement=0.0)}),
        ("llama", {"max_model_len": 20}),
        ("llama", {"loading": LoadingOptions(disk_offload=True, offload_memory_bytes=200_000)}),
        ("llama", {"engine": "padded", "decoding": DecodingOptions(max_input_tokens=30, max_new_tokens=3)}),
        ("llama", {"decoding": DecodingOptions(num_beams=3)}),
        ("gemma2", {}),
        ("gpt2", {}),
        ("qwen3-moe", {"dtype": "bfloat16"}),
        ("t5", {}),
        ("bloom", {}),
    ],
    ids=str,
)
def test_a_sound_worker_passes(tmp_path, variant, settings):
    assert_passes_easily(checked(save_model(tmp_path, variant=variant), **settings))


@pytest.mark.parametrize("engine", ["planned", "padded"])
@pytest.mark.parametrize("kind", ["lora", "prompt", "prefix"])
def test_a_worker_with_an_adapter_passes(llama, tmp_path, kind, engine):
    save_adapter(tmp_path, kind)
    assert_passes_easily(checked(llama, adapter=tmp_path, engine=engine))


def test_four_bit_weights_pass(tmp_path):
    save_four_bit(tmp_path)
    assert_passes_easily(checked(tmp_path / "gptq"))


def test_a_rotary_embedding_that_rescales_in_long_rows_passes(tmp_path):
    rope = {"type": "longrope", "short_factor": [1.0] * 3, "long_factor": [4.0] * 3}
    folder = save_model(tmp_path, variant="phi3", original_max_position_embeddings=200, rope_scaling=rope)
    assert_passes_easily(checked(folder))


def test_a_cpu_is_checked_only_on_request(llama):
    profile = worker_for(llama).profile
    assert profile.self_check is None
    assert "self_check" not in profile.startup


@pytest.mark.parametrize(
    ("fault", "evidence"),
    [
        (faults.stale_cache, "first token of an answer is right"),
        (faults.lost_write, "first token of an answer is right"),
        (faults.stale_input(), "first token of an answer is right"),
        (faults.wrong_position, "first token of an answer is right"),
        (faults.wrong_after_shared_prefix, "Only rows that share a prefix"),
        (faults.not_a_number, "NaN"),
    ],
)
def test_a_fault_in_the_planned_engine_is_caught(llama, torch_backend, monkeypatch, fault, evidence):
    monkeypatch.setattr(HfModel, "forward", faults.faulty_forward(fault))
    with pytest.raises(WrongAnswers, match=f"{evidence}.*likeliest cause is the planned engine; use --engine padded"):
        checked(llama)


def test_so_is_a_wrong_mask(llama, torch_backend):
    with faults.wrong_mask(), pytest.raises(WrongAnswers, match="differ from those of the model's plain forward pass"):
        checked(llama)


def test_an_operator_may_accept_a_difference(llama, torch_backend, monkeypatch):
    monkeypatch.setattr(HfModel, "forward", faults.faulty_forward(faults.wrong_position))
    with pytest.raises(WrongAnswers, match="raise --self-check-tolerance") as refusal:
        checked(llama)
    enough = round(refusal.value.check.difference + 0.1, 1)
    assert worker_for(llama, self_check_tolerance=enough).profile.self_check.tolerance == enough


def test_row_adapters_pass_unless_the_engine_drops_them(llama, torch_backend, tmp_path, monkeypatch):
    adapters = save_loras(tmp_path)
    assert_passes_easily(checked(llama, adapter=adapters))
    monkeypatch.setattr(LoraHooks, "_add", lambda _self, _layer, _inputs, out: out)
    with pytest.raises(WrongAnswers, match="Only rows with an adapter") as refusal:
        checked(llama, adapter=adapters)
    assert "--engine padded" not in str(refusal.value)  # That engine has no row adapters.


def test_speculation_is_checked_whether_or_not_it_would_pay(llama, monkeypatch):
    assert_passes_easily(checked(llama, speculate=str(llama)))
    widened = speculator._widened

    def with_other_drafts(step, drafts):
        return widened(step, {state: [token // 2 for token in tokens] for state, tokens in drafts.items()})

    monkeypatch.setattr(speculator, "_widened", with_other_drafts)
    with pytest.raises(WrongAnswers, match="cause is speculative decoding; leave out --speculate"):
        checked(llama, speculate=str(llama))


@pytest.mark.parametrize("decoding", [DecodingOptions(), DecodingOptions(num_beams=2)], ids=["sampling", "beams"])
def test_a_padded_engine_that_attends_to_its_padding_is_caught(llama, monkeypatch, decoding):
    generate = HfGenerator._generate
    monkeypatch.setattr(
        HfGenerator, "_generate", lambda self, tokens, mask, rest: generate(self, tokens, torch.ones_like(mask), rest)
    )
    with pytest.raises(WrongAnswers, match="padded engine's log-probabilities differ") as refusal:
        checked(llama, engine="padded", decoding=decoding)
    assert ("--engine planned" in str(refusal.value)) != decoding.is_search


@pytest.mark.main_environment_only
@pytest.mark.parametrize(("family", "dtype"), [("bert", "float32"), ("mpnet", "bfloat16"), ("t5", "float32")])
def test_an_encoder_passes_unless_it_attends_to_its_padding(tmp_path, monkeypatch, family, dtype):
    save_encoder(tmp_path / "model", family)
    assert_passes_easily(checked(tmp_path / "model", static_shapes=True, dtype=dtype))
    monkeypatch.setattr(PackAttention, "_hidden", lambda *_: None)
    with pytest.raises(WrongAnswers, match=r"vectors differ.*leave out --static-shapes"):
        checked(tmp_path / "model", static_shapes=True, dtype=dtype)


def test_the_check_leaves_nothing_in_the_cache_or_the_statistics(llama, monkeypatch):
    added = []
    add = PlannedEngine.add
    monkeypatch.setattr(PlannedEngine, "add", lambda self, sequences: added.extend(sequences) or add(self, sequences))
    worker = checked(llama, static_shapes=True)
    assert worker.padded_share() is None
    prompt = max((sequence.prompt for sequence in added), key=len)
    (sequence,) = worker.processor.to_sequences(request(prompt, 1), 0.0)
    run_to_end(worker.engine, [sequence])
    assert sequence.prompt_computed == len(prompt) > 128


def test_a_run_reports_its_check_and_writes_nothing_if_it_fails(run, output, torch_backend, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(HfModel, "forward", faults.faulty_forward(faults.lost_write))
        outcome = run([completion()], "--self-check-tolerance", 0.3)
    assert (outcome.status, output.exists()) == (2, False)
    assert "Error: The self-check failed" in outcome.err
    outcome = run([completion()], "--self-check-tolerance", 0.3)
    assert outcome.stats["worker"]["self_check"]["difference"] < 0.3
    assert "differs from the plain forward pass by" in outcome.err
