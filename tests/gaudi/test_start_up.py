"""Whole commands in processes of their own, since the order of imports is part of what is tested."""

import json
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from habana_frameworks import card

from support.batches import bodies, completion, write_batch
from support.models.encoders import TEXTS, save_classifier, save_plain_encoder
from support.workers import ROWS, prompt_of, request, tokens, worker_for
from warmbatch_worker.config.settings import Fp8Settings, GaudiOptions, LoadingOptions
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.quantization.calibration import run_to_end
from warmbatch_worker.request import Embedding, Request, Reranking


@pytest.fixture
def run(tmp_path, stock, clean_environment, output):
    rows = [completion(prompt_of(length), max_tokens=limit, return_token_ids=True) for length, limit in ROWS]
    batch, log, stats = write_batch(tmp_path / "batch.jsonl", rows), tmp_path / "calls", tmp_path / "stats.json"
    (tmp_path / "scratch").mkdir()

    def call(*flags, command=("run", batch, "-o", output, "--stats", stats), model=stock["llama"][0], **variables):
        log.write_text("")
        settings = [
            "--model",
            model,
            "--dtype",
            "float32",
            "--max-num-seqs",
            4,
            "--store",
            tmp_path / "store",
        ]
        arguments = [
            sys.executable,
            "-m",
            "warmbatch",
            *command,
            *settings,
            "--scratch-dir",
            tmp_path / "scratch",
            *flags,
        ]
        variables = clean_environment | {"STANDIN_LOG": str(log)} | variables
        done = subprocess.run(list(map(str, arguments)), env=variables, capture_output=True, text=True, cwd=tmp_path)
        assert "Traceback" not in done.stderr, done.stderr
        done.calls = [json.loads(line) for line in log.read_text().splitlines()]
        names = [call["call"] for call in done.calls if call["call"] != "FusedSDPA"]
        if waits := [at for at, name in enumerate(names) if name == "synchronize"]:
            del names[waits[0] : waits[-1]]  # The self-check, whose plain pass has graphs of its own.
        done.graphs = names.count("graph")
        done.order = [name for name, _ in groupby(names)]
        if done.returncode == 0 and command[0] == "run":
            done.stats, done.tokens = (
                json.loads(stats.read_text()),
                [b["choices"][0]["token_ids"] for b in bodies(output)],
            )
        assert not list((tmp_path / "scratch").iterdir())
        return done

    return call


def test_a_whole_job_finds_the_card_and_gives_stock_tokens(run, stock):
    done = run(PT_HPU_WEIGHT_SHARING="the operator's")
    assert done.tokens == stock["llama"][1]
    assert done.stats["worker"].keys() & {"self_check", "late_compilations", "cpu_fallbacks"} == {"self_check"}
    assert done.order == ["import torch", "seed", "to", "wrap_in_hpu_graph", "const", "graph", "synchronize"]
    environment = done.calls[0]["environment"]
    assert (environment["PT_HPU_LAZY_MODE"], environment["PT_HPU_WEIGHT_SHARING"]) == ("1", "the operator's")
    (const,) = (call for call in done.calls if call["call"] == "const")
    assert (const["was_empty"], const["clear"], const["compress"], Path(const["path"]).exists()) == (
        True,
        True,
        False,
        False,
    )
    worker = done.stats["worker"]
    assert (worker["device"], worker["engine"]) == ("STAND-IN, graphs mode", "padded")
    assert worker["graphs"] == done.graphs
    assert worker["compile_seconds"] == done.stats["startup"]["warm_up"]
    memory = done.stats["memory"]
    assert 0 < memory["in_use"] < memory["peak"] < memory["total"] == 2**32
    assert "Using the padded engine" in done.stderr
    assert done.stderr.count("Using 1 of 2 cards; with --data-parallel 2") == 1


def test_after_calibrate_a_pod_neither_measures_nor_compiles_and_only_rank_0_logs(run):
    flags = ["--quantize", "fp8", "--min-agreement", 0.3]
    ahead = run(*flags, command=["calibrate"], RANK="1", WORLD_SIZE="2")
    assert (ahead.returncode, "Calibrating" in ahead.stderr, "padded engine" in ahead.stderr) == (0, False, False)
    assert [call["dtypes"] for call in ahead.calls if call["call"] == "to"] == [
        ["torch.float32"],
        ["torch.float8_e4m3fn"],
    ]
    assert ahead.calls[0]["environment"]["PT_HPU_ENABLE_LAZY_COLLECTIVES"] == "true"

    pod = run(*flags)
    # Neural Compressor runs graphs of its own while it converts.
    steps = [call["call"] for call in pod.calls if call["call"] not in ("graph", "synchronize", "FusedSDPA")]
    assert [name for name, _ in groupby(steps)] == [
        *("import torch", "hpu_set_env", "seed", "to"),
        *("wrap_in_hpu_graph", "const", "hpu_initialize"),
    ]
    assert [call["dtypes"] for call in pod.calls if call["call"] == "to"] == [["torch.float8_e4m3fn"]]
    assert (pod.stats["worker"]["graphs"], "Calibrating" in pod.stderr, "Restored" in pod.stderr) == (0, False, True)
    assert 0.3 < pod.stats["worker"]["agreement"] < 1


def test_torch_compile_with_the_hpu_backend(run, stock):
    done = run("--hpu-mode", "compile", "--max-num-seqs", 2, "--no-const-serialization")
    assert done.tokens == stock["llama"][1]
    assert done.order == ["import torch", "seed", "to", "graph", "synchronize"]
    assert done.calls[0]["environment"]["PT_HPU_LAZY_MODE"] == "0"


@pytest.mark.parametrize("flags", [[], ["--hpu-mode", "graphs"]], ids=["compile", "graphs"])
def test_the_planned_engine_loads_no_optimum_habana_and_compiles_only_in_the_warm_up(run, stock, flags):
    done = run("--engine", "planned", "--max-num-batched-tokens", 8, *flags, PYTHONPROFILEIMPORTTIME="1")
    assert done.tokens == stock["llama"][1]
    assert (" optimum.habana" in done.stderr, " transformers" in done.stderr) == (False, True)
    assert done.order[-2:] == ["graph", "synchronize"]
    assert done.calls[0]["environment"]["PT_HPU_LAZY_MODE"] == ("1" if flags else "0")


def test_the_planned_engine_in_fp8(run):
    flags = "--hpu-mode", "graphs", "--max-num-batched-tokens", 64, "--quantize", "fp8", "--min-agreement", 0.3
    done = run("--engine", "planned", *flags)
    assert (done.order[-2:], 0.3 < done.stats["worker"]["agreement"] < 1) == (["graph", "synchronize"], True)
    assert [call["dtypes"] for call in done.calls if call["call"] == "to"][-1] == ["torch.float8_e4m3fn"]


@pytest.mark.parametrize("strategy", ["deepspeed", "native"])
def test_two_ranks_through_optimum_habana(run, stock, strategy):
    folder, expected = stock["even"]
    done = run("--tensor-parallel", 2, "--parallel-strategy", strategy, "--max-num-seqs", 2, model=folder)
    assert (done.returncode, done.stderr.count("padded engine instead")) == (0, 1), done.stderr
    assert done.tokens == expected
    assert sorted(call["module"] for call in done.calls if call["call"] == "hccl") == ["0", "1"]


def test_embeddings_in_buckets_that_the_warm_up_has_met(tmp_path, calls):
    def vectors(worker):
        requests = [Request([text], 0, embedding=Embedding()) for text in TEXTS]
        run_to_end(worker.engine, samples := [worker.processor.to_sequences(each, 0.0)[0] for each in requests])
        return np.frombuffer(b"".join(sample.embedding for sample in samples), np.float32)

    for family in ("bert", "mpnet", "t5"):
        with card.count() as counts:
            worker = worker_for(folder := save_plain_encoder(tmp_path / family, family), device="hpu", data_parallel=1)
        assert counts.captures == len(worker.engine.packer.shapes)
        calls.clear()
        assert (np.allclose(vectors(worker), vectors(worker_for(folder, device="cpu")), atol=1e-4), calls) == (True, [])


@pytest.mark.self_checked
def test_the_newer_encoders_and_a_cross_encoder_pass_the_self_check(tmp_path, calls):
    """The self-check compares them with the models of transformers 4.55, whose modules differ from those of 5."""
    if "optimum.habana" in sys.modules:  # An encoder's worker never loads it.
        pytest.skip("optimum-habana has replaced transformers' Gemma 3 in this process; run this test alone")
    embedding = Request(TEXTS, 0, embedding=Embedding())
    requests = {save_plain_encoder(tmp_path / family, family): embedding for family in ("modernbert", "embeddinggemma")}
    requests[save_classifier(tmp_path / "bert")] = Request(TEXTS, 0, reranking=Reranking(["the sky"]))
    for folder, asked in requests.items():
        outputs = []
        for device in ("cpu", "hpu"):
            worker = worker_for(folder, device=device, data_parallel=1, always_check=True)
            calls.clear()
            run_to_end(worker.engine, sequences := worker.processor.to_sequences(asked, 0.0))
            outputs.append(np.frombuffer(b"".join(each.embedding for each in sequences), np.float32))
            assert (worker.profile.self_check.difference < 1e-4, calls) == (True, [])
        assert np.allclose(*outputs, atol=1e-4)


def test_without_a_card(run):
    refused = run("--device", "hpu", STANDIN_NO_CARD="1")
    assert (refused.returncode, "no Gaudi card; install" in refused.stderr.splitlines()[-1]) == (2, True)
    assert "CPU" in run("--engine", "padded", STANDIN_NO_CARD="1").stats["worker"]["device"]


def test_a_model_that_fits_only_in_fp8_is_calibrated_on_the_host_and_served(stock, calls, monkeypatch):
    from warmbatch_worker.checkpoints import model as loading

    monkeypatch.setattr(loading, "count_parameters", lambda *_, **__: 10**8)
    monkeypatch.setenv("STANDIN_MEMORY", str(2 * 10**8))
    with pytest.raises(Refused, match="use --quantize fp8"):
        worker_for(stock["llama"][0], device="hpu")
    with pytest.raises(Refused, match="leave out --use-flash-attention"):
        worker_for(stock["llama"][0], device="hpu", fp8=Fp8Settings(), gaudi=GaudiOptions(use_flash_attention=True))
    worker = worker_for(stock["llama"][0], device="hpu", fp8=Fp8Settings(min_agreement=0.3))
    assert [call["dtypes"] for call in calls if call["call"] == "to"] == [["torch.float8_e4m3fn"]]
    assert len(tokens(worker, [request(7, 4, stopping={"ignore_eos": True})])[0]) == 4


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"engine": "planned", "static_shapes": False}, "on Gaudi it has no --no-static-shapes"),
        ({"engine": "padded", "loading": LoadingOptions(disk_offload=True)}, "add --quantize fp8"),
        ({"dtype": "float16"}, "bfloat16"),
        ({"gaudi": GaudiOptions(attn_softmax_bf16=True)}, "needs --dtype bfloat16"),
        ({"gaudi": GaudiOptions(hpu_mode="compile")}, "contradicts PT_HPU_LAZY_MODE=1"),
        ({"gaudi": GaudiOptions(hpu_mode="lazy", limit_hpu_graphs=True)}, "is for --hpu-mode graphs"),
    ],
)
def test_what_gaudi_cannot_honour_is_refused(stock, settings, said):
    with pytest.raises(Refused, match=said):
        worker_for(stock["llama"][0], device="hpu", **settings)
