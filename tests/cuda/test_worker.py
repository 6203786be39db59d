"""Workers on CUDA, from their start to their answers: the defaults, FP8, and what they do when a kernel fails."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from support import images
from support.cuda import A100, DEVICE, HAS_CARD, StandinCuda, StandinGraphs, on_a_card
from support.faults import faulty_forward
from support.models.decoders import CONTEXT, save_model, tiny_model
from support.models.quantized import MIXTURE_SIZES, SIZES, library_model, quantized, save_compressed
from support.models.vision import save_vision_model
from support.workers import choices, request, stock_tokens, tokens, worker_for
from warmbatch_worker.config.settings import Fp8Settings, WorkerSettings
from warmbatch_worker.engines.fp8_linear import scaled_product
from warmbatch_worker.engines.planned.hf_model import HfModel, RotaryTable
from warmbatch_worker.engines.planned.step import BLOCK_SIZE
from warmbatch_worker.engines.planned.triton_backend import backend, layers
from warmbatch_worker.engines.planned.windows import Window
from warmbatch_worker.engines.scaled_linear import ScaledLinear
from warmbatch_worker.errors import Refused, WrongAnswers
from warmbatch_worker.loading.fit import cache_bytes
from warmbatch_worker.loading.quantization import calibration
from warmbatch_worker.profile import DeviceMemory
from warmbatch_worker.selfcheck.rows import CheckRow, RowMaker

GIB = 2**30
ROWS = [(2, 3), (7, 4)]
FP8_SIZES = {"hidden_size": 64, "intermediate_size": 96}
FP8 = Fp8Settings(prompts=tuple(request(length, 1) for length in (6, 7, 8, 9)), min_agreement=0.5)
without_a_card = pytest.mark.skipif(HAS_CARD, reason="the fault is planted in the stand-in")


@pytest.fixture
def start(monkeypatch, model_folder):
    def short_check(maker):
        return [[CheckRow(sequence=maker._generating(maker._tokens(9), adapter="", answer=4), batch=0)]]

    if not HAS_CARD:  # The whole check would take the interpreter minutes.
        monkeypatch.setattr(RowMaker, "generation_batches", short_check)
        monkeypatch.setattr(calibration, "ANSWER_TOKENS", 8)
    with nullcontext() if HAS_CARD else on_a_card():
        sizes = {"device": "cuda", "max_num_batched_tokens": 8, "kv_cache_memory_bytes": 2**20}
        yield lambda folder=model_folder, **settings: worker_for(folder, **sizes | settings)


def answers(worker, **options):
    return tokens(worker, [request(*row, **options) for row in ROWS])


def paths_of(worker):
    """Return whether the worker uses the kernels, and how many graphs it replays."""
    own = worker.engine.backend
    return own.runs_ahead, len(getattr(own, "_graphs", ()))


@pytest.mark.parametrize(
    ("settings", "paths"), [({}, (True, 1)), ({"enforce_eager": True}, (True, 0)), ({"use_triton": False}, (False, 0))]
)
def test_kernels_and_graphs_are_the_default_and_can_be_turned_off(start, caplog, settings, paths):
    worker = start(**settings)
    assert (paths_of(worker), worker.profile.graphs or 0) == (paths, paths[1])
    assert worker.profile.self_check.difference < 1e-3
    assert answers(worker) == stock_tokens(tiny_model(), ROWS)
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


def test_a_wrong_kernel_gives_way_to_torchs_operations(start, caplog, monkeypatch):
    attend = backend.attend
    monkeypatch.setattr(backend, "attend", lambda *given: attend(*given[:4], Window(2), *given[5:]))
    worker = start()
    assert paths_of(worker) == (False, 0)
    assert "tries again with torch's operations in place of the Triton kernels" in caplog.text
    assert answers(worker) == stock_tokens(tiny_model(), ROWS)


def test_the_whole_self_check_finds_a_fault_beyond_three_blocks(tmp_path, monkeypatch):
    def forgetful(tokens, positions, attend):
        def with_late_tokens_blind(*given):
            out = attend(*given)
            return out * (positions < 3 * BLOCK_SIZE).view(-1, *[1] * (out.dim() - 1))

        return tokens, positions, with_late_tokens_blind

    folder = save_model(tmp_path, max_position_embeddings=1024)
    settings = {"device": "cuda", "use_triton": False, "kv_cache_memory_bytes": 2**22}
    with nullcontext() if HAS_CARD else on_a_card():
        assert worker_for(folder, **settings).profile.self_check.difference < 1e-3
        monkeypatch.setattr(HfModel, "forward", faulty_forward(forgetful))
        with pytest.raises(WrongAnswers):
            worker_for(folder, **settings)


def test_the_cache_leaves_a_reserve_on_a_card_that_others_use_too():
    memory = DeviceMemory(in_use=2 * GIB, peak=2 * GIB, free=6 * GIB, total=12 * GIB)
    assert cache_bytes(WorkerSettings(), StandinCuda, 1, memory, working=GIB) == 4 * GIB


def test_a_kernel_that_computes_nan_gives_way_too(start, caplog, monkeypatch):
    activate = layers.activate
    monkeypatch.setattr(layers, "activate", lambda *given: activate(*given) * torch.nan)
    assert answers(start(enforce_eager=True)) == stock_tokens(tiny_model(), ROWS)
    assert "NaN or infinity. The worker tries again with torch's operations" in caplog.text


def test_a_kernel_that_does_not_compile_gives_way_too(start, caplog, monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(backend, "attend", fail)
    worker = start()
    assert paths_of(worker) == (False, 0)
    assert "do not run here (RuntimeError: Failed to find C compiler)" in caplog.text
    assert answers(worker) == stock_tokens(tiny_model(), ROWS)


def test_a_fault_that_torchs_operations_share_is_refused(start, monkeypatch):
    without_positions = torch.ones(2, CONTEXT, 12, device=DEVICE)
    monkeypatch.setattr(RotaryTable, "table", lambda _: without_positions)
    with pytest.raises(WrongAnswers, match="serves nothing"):
        start(enforce_eager=True)


@without_a_card
def test_a_graph_that_replays_nothing_is_given_up_and_the_kernels_stay(start, caplog, monkeypatch):
    monkeypatch.setattr(StandinGraphs, "record", lambda _, run: run() or (lambda: None))
    worker = start()
    assert paths_of(worker) == (True, 0)
    assert "tries again without CUDA graphs" in caplog.text
    assert answers(worker) == stock_tokens(tiny_model(), ROWS)


@without_a_card
def test_a_layer_that_waits_for_the_card_runs_without_graphs(start, caplog, monkeypatch):
    activate = layers.activate

    def waiting(states, *rest):
        states[0, 0].item()
        return activate(states, *rest)

    monkeypatch.setattr(layers, "activate", waiting)
    assert paths_of(start()) == (True, 0)
    assert "CUDA graphs cannot be recorded" in caplog.text


@without_a_card
def test_an_old_card_gets_torchs_operations_and_no_fp8(start, caplog, monkeypatch):
    monkeypatch.setattr(StandinCuda, "card", replace(A100, capability=(7, 5)))
    assert paths_of(start()) == (False, 0)
    assert "too old for the Triton kernels" in caplog.text
    with pytest.raises(Refused, match=r"compute capability 8\.9"):
        start(fp8=FP8)


@pytest.mark.parametrize("kind", ["prompt", "prefix", "adaption"])
def test_an_adapter_for_all_rows(start, tmp_path, kind):
    pytest.importorskip("peft")
    from support.models.adapters import save_adapter

    expected = save_adapter(tmp_path, kind)
    worker = start(adapter=tmp_path)
    assert paths_of(worker) == (True, 1)
    assert tokens(worker, [request(7, 4)]) == [expected[1][:4]]


def test_rows_with_and_without_an_adapter_in_one_graph(start, tmp_path):
    pytest.importorskip("peft")
    from support.models.adapters import save_adapter

    expected = save_adapter(tmp_path, "lora")
    worker = start(adapter={"own": tmp_path})
    assert paths_of(worker) == (True, 1)
    both = tokens(worker, [request(7, 4, adapter="own"), request(7, 4)])
    assert both == [expected[1][:4], *stock_tokens(tiny_model(), [(7, 4)])]


@without_a_card
def test_two_ranks_use_the_kernels_and_fall_back_together(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("from support import cuda\ncuda.choose._detect = cuda.StandinCuda\n")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    folder = save_model(tmp_path / "model", intermediate_size=96)
    script = [sys.executable, Path(__file__).with_name("two_ranks.py"), folder]
    done = subprocess.run(script, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = stock_tokens(tiny_model(intermediate_size=96), [(7, 4)])
    assert json.loads(done.stdout) == {"TritonSampler": expected, "DeviceSampler": expected}


@pytest.mark.skipif(HAS_CARD and not StandinCuda.card.has_fp8, reason="the card has no FP8")
class TestFp8:
    @pytest.fixture
    def folder(self, tmp_path):
        return save_model(tmp_path / "model", **FP8_SIZES)

    def test_it_is_calibrated_once_and_all_paths_round_alike(self, start, folder, tmp_path, monkeypatch):
        def first_scores(worker):
            return [own[0].logprobs[0].token.logprob for own in choices(worker, [request(9, 1, logprobs=0)])]

        fused = start(folder, fp8=FP8, store=tmp_path)
        assert (fused.profile.engine, paths_of(fused)) == ("planned", (True, 1))
        assert fused.profile.agreement >= 0.5
        model = fused.engine.backend._model._model
        converted = [each.weight.dtype for each in model.modules() if isinstance(each, ScaledLinear)]
        assert converted == [torch.float8_e4m3fn] * 14
        monkeypatch.setattr(calibration, "write_reference", None)
        plain = start(folder, fp8=FP8, store=tmp_path, use_triton=False)
        assert plain.profile.variant == fused.profile.variant
        assert first_scores(fused) == pytest.approx(first_scores(plain), abs=0.05)

    def test_the_padded_engine_has_it_too(self, start, folder):
        assert start(folder, fp8=FP8, engine="padded", max_num_batched_tokens=None).profile.agreement >= 0.5

    def test_wrong_scales_fail_the_agreement(self, start, folder, monkeypatch):
        monkeypatch.setattr("warmbatch_worker.loading.quantization.scaled_fp8._HEADROOM", 0.001)
        with pytest.raises(Refused, match="of the original's tokens"):
            start(folder, fp8=FP8, use_triton=False)

    def test_a_model_that_would_hardly_be_converted_is_refused(self, start, tmp_path):
        with pytest.raises(Refused, match="hold only 0%"):
            start(save_model(tmp_path, variant="gpt2"), fp8=FP8)

    def test_neural_compressors_settings_are_refused(self, start, folder):
        with pytest.raises(Refused, match="does not go through Neural Compressor"):
            start(folder, fp8=replace(FP8, config={"observer": "maxabs"}))


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_images_give_transformers_answers_on_the_kernels(start, tmp_path, kind):
    rows = [[images.picture(1, size=(16, 24)), "a"], ["b"]]
    expected = images.stock_answers(save_vision_model(tmp_path, kind), tmp_path, rows, max_tokens=2)
    # A step must hold Gemma's whole image, and the interpreter is slow to record graphs of that size.
    worker = start(tmp_path, **{"max_num_batched_tokens": 40, "enforce_eager": True} if kind == "gemma3" else {})
    assert images.scored_answers(worker, rows, max_tokens=2) == expected
    assert paths_of(worker) == (True, 0 if kind == "gemma3" else 1)


@pytest.mark.skipif(HAS_CARD and not StandinCuda.card.has_fp8, reason="the card has no FP8")
class TestFp8Checkpoints:
    def layers_in_fp8(self, worker):
        model = worker.engine.backend._model._model
        return sum(each.dtype == torch.float8_e4m3fn for each in model.parameters())

    @pytest.mark.parametrize("scheme", ["fp8-tensor", "fp8-channel", "fp8-block"])
    def test_it_stays_in_fp8_and_gives_its_librarys_tokens_on_every_path(self, start, tmp_path, scheme):
        def with_biases():
            return tiny_model(attention_bias=True, num_hidden_layers=1, **SIZES)

        expected = stock_tokens(quantized(scheme, model=with_biases()), ROWS)
        worker = start(save_compressed(tmp_path, scheme, model=with_biases()))
        assert (self.layers_in_fp8(worker), paths_of(worker)) == (7, (True, 1))
        assert (answers(worker), worker.profile.variant) == (expected, "checkpoint in FP8")
        assert answers(start(tmp_path, use_triton=False)) == expected
        assert answers(start(tmp_path, engine="padded", max_num_batched_tokens=None)) == expected

    def test_rows_choose_an_adapter_beside_it(self, start, tmp_path):
        peft = pytest.importorskip("peft")
        from support.models.adapters import save_adapter

        save_adapter(tmp_path / "own", "lora", **SIZES)
        model = peft.PeftModel.from_pretrained(quantized("fp8-block"), tmp_path / "own").get_base_model()
        worker = start(save_compressed(tmp_path / "model", "fp8-block"), adapter={"own": tmp_path / "own"})
        assert (self.layers_in_fp8(worker), paths_of(worker)) == (14, (True, 1))
        assert answers(worker, adapter="own") == stock_tokens(model, ROWS) != stock_tokens(quantized("fp8-block"), ROWS)

    def test_the_experts_of_a_mixture_are_expanded_and_its_other_layers_are_not(self, start, tmp_path):
        save_compressed(tmp_path, "fp8-channel", model=tiny_model("qwen2-moe", **MIXTURE_SIZES))
        worker = start(tmp_path, use_triton=False)
        assert (self.layers_in_fp8(worker), answers(worker)) == (14, stock_tokens(library_model(tmp_path), ROWS))

    def test_a_card_without_fp8_gets_expanded_weights_and_the_same_tokens(self, start, tmp_path, monkeypatch):
        monkeypatch.setattr(StandinCuda, "card", replace(StandinCuda.card, capability=(8, 0)))
        worker = start(save_compressed(tmp_path, "fp8-channel"))
        assert (self.layers_in_fp8(worker), paths_of(worker)) == (0, (True, 1))
        assert answers(worker) == stock_tokens(quantized("fp8-channel"), ROWS)

    def test_the_self_check_finds_a_wrong_product_and_names_the_way_around_it(self, start, tmp_path, monkeypatch):
        monkeypatch.setattr("warmbatch_worker.devices.cuda.scaled_product", lambda *given: -scaled_product(*given))
        with pytest.raises(WrongAnswers, match="--load-format expanded"):
            start(save_compressed(tmp_path, "fp8-channel"), use_triton=False)
