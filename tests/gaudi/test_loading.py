"""Getting a model onto the cards: the environment, copies of an encoder, offload, and the bridge's inference mode."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from support.batches import read_lines
from support.models.decoders import save_model
from support.models.encoders import TEXTS, save_plain_encoder
from support.workers import ROWS, request, tokens, worker_for
from warmbatch_worker.checkpoints.source import Models, find_model
from warmbatch_worker.config.settings import Fp8Settings, GaudiOptions, LoadingOptions, WorkerSettings
from warmbatch_worker.devices.gaudi.device import usable_cards
from warmbatch_worker.devices.gaudi.environment import set_environment
from warmbatch_worker.devices.gaudi.inference import enter_inference_mode, mark_scales_constant
from warmbatch_worker.errors import Refused
from warmbatch_worker.startup.resolve import resolve_without_device

LITTLE = LoadingOptions(disk_offload=True, offload_memory_bytes=170_000)  # Of 300,000.


def test_embeddings_take_every_visible_card_without_a_flag(tmp_path, clean_environment, ask):
    folder = save_plain_encoder(tmp_path / "model")
    (table := tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    flags = "--embed", "text", "--model", folder, "--dtype", "float32", "--max-num-seqs", "1", "--hpu-mode", "lazy"
    variables = {"STANDIN_LOG": str(log := tmp_path / "calls"), "HABANA_VISIBLE_MODULES": "0,1"}
    command = [sys.executable, "-m", "warmbatch", "run", table, "-o", spread := tmp_path / "spread.jsonl", *flags]
    done = subprocess.run(command, env=clean_environment | variables, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, "2 copies" in done.stderr, "2 ranks" in done.stderr) == (0, True, True), done.stderr
    calls = read_lines(log)
    assert sorted(call["module"] for call in calls if call["call"] == "hccl") == ["0", "1"]
    imports = [call["environment"] for call in calls if call["call"] == "import torch"]
    assert [each["PT_HPU_ENABLE_LAZY_COLLECTIVES"] for each in imports] == ["true", "true"]

    vectors = [row["embedding"] for row in read_lines(spread)]
    on_cpu = ask(table, "--embed", "text", "--device", "cpu", "--store", tmp_path / "other", model=folder)
    assert np.allclose(vectors, [row["embedding"] for row in on_cpu.rows], atol=1e-4)


@pytest.mark.parametrize(
    ("variables", "cards"),
    [
        ({}, 8),
        ({"HABANA_VISIBLE_MODULES": "4,5,6,7"}, 4),
        ({"HABANA_VISIBLE_MODULES": "3"}, 1),
        ({"HLS_MODULE_ID": "0"}, 1),
    ],
    ids=str,
)
def test_only_the_cards_given_to_this_process_count(monkeypatch, variables, cards):
    monkeypatch.setattr("habana_frameworks.torch.hpu.device_count", lambda: 8)
    monkeypatch.setattr(os, "environ", variables)
    assert usable_cards() == cards


@pytest.mark.parametrize(("ranks", "given", "expected"), [(1, None, None), (2, None, "0"), (2, "1", "1")])
def test_tensor_parallel_turns_parallel_accumulation_off(monkeypatch, ranks, given, expected):
    monkeypatch.setattr(os, "environ", {"PT_HPU_LAZY_ACC_PAR_MODE": given} if given else {})
    set_environment(WorkerSettings(tensor_parallel=ranks))
    assert os.environ.get("PT_HPU_LAZY_ACC_PAR_MODE") == expected


@pytest.mark.parametrize("reuse_cache", [False, True])
def test_starcoder2_gives_stock_tokens_without_the_fused_kernel(stock, reuse_cache):
    folder, expected = stock["starcoder2"]
    worker = worker_for(folder, device="hpu", gaudi=GaudiOptions(reuse_cache=reuse_cache, use_flash_attention=False))
    assert tokens(worker, [request(*row) for row in ROWS[:4]]) == expected[:4]


def test_gemma_3_takes_the_planned_engine(tmp_path):
    models = Models(find_model(str(save_model(tmp_path, variant="gemma3"))))
    assert resolve_without_device(models, WorkerSettings(), "hpu").engine == "planned"


@pytest.mark.parametrize("variant", ["starcoder2", "gemma2", "mixtral"])
def test_a_model_is_refused_beyond_a_sliding_window_that_would_be_ignored(tmp_path, variant):
    models = Models(find_model(str(save_model(tmp_path, variant=variant, sliding_window=64))))
    assert resolve_without_device(models, WorkerSettings(max_model_len=64), "hpu").engine == "padded"
    with pytest.raises(Refused, match="use --max-model-len 64 or less"):
        resolve_without_device(models, WorkerSettings(), "hpu")


def test_only_layers_that_stay_on_disk_rule_out_graphs(monkeypatch):
    def mode(**options):
        monkeypatch.setattr(os, "environ", {})
        return set_environment(WorkerSettings(loading=LITTLE, **options)).mode

    graphs = GaudiOptions(hpu_mode="graphs")
    assert (mode(), mode(gaudi=graphs, fp8=Fp8Settings())) == ("eager", "graphs")
    with pytest.raises(Refused, match="A graph cannot read weights from disk"):
        mode(gaudi=graphs)


def test_each_release_marks_only_scales_as_constant_and_prints_nothing(capsys):
    marked = []

    def recent(model=None, mark_only_scales_as_const=False, mark_scales=True, mark_non_scales=True):
        print("An argument will be removed.")
        marked.append(("recent", mark_only_scales_as_const, mark_scales, mark_non_scales))

    def older(model=None, mark_only_scales_as_const=False):
        marked.append(("older", mark_only_scales_as_const))

    for release in (
        SimpleNamespace(hpu_inference_initialize=recent, hpu_initialize=older),
        SimpleNamespace(hpu_inference_initialize=older),
        SimpleNamespace(hpu_initialize=older),
    ):
        mark_scales_constant(release, model=None)
    enter_inference_mode(SimpleNamespace(hpu_set_env=lambda: print("It is deprecated.")))
    assert marked == [("recent", False, True, False), ("older", True), ("older", True)]
    assert capsys.readouterr().out == ""
