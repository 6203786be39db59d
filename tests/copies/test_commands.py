"""`--data-parallel` with a real model that generates, in each command that takes the flag."""

import json
import logging
from collections import defaultdict

import pytest
import torch

from support.batches import answers, chat, completion, read_lines, write_batch
from warmbatch_worker.checkpoints.source import Models, find_model
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices import host
from warmbatch_worker.devices.cpu import Cpu
from warmbatch_worker.errors import Refused
from warmbatch_worker.startup.copies import on_every_card
from warmbatch_worker.startup.resolve import resolve_without_device

needs_two_cores = pytest.mark.skipif(host.allowed_cores() < 2, reason="a copy needs a core")

PREFIXES = ["The sky over the harbour is " * 4, "A story about a small cat: " * 4]
ROWS = [completion(f"{PREFIXES[at % 2]}{at}", temperature=at % 3, logprobs=2, n=1 + at % 2) for at in range(24)]
TWO = "--data-parallel", 2


@pytest.mark.slow
@needs_two_cores
def test_two_copies_share_one_shard_by_prefix_and_give_the_same_bits(run, output, tmp_path):
    one = run(ROWS, "--store", tmp_path / "one")
    expected = answers(output)
    two = run(ROWS, *TWO)
    assert (two.status, answers(output)) == (0, expected), two.err
    assert (two.stats["rows"], two.stats["tokens"]["completion"]) == (
        one.stats["rows"],
        one.stats["tokens"]["completion"],
    )
    assert two.stats["worker"]["device"].endswith(", 2 copies")
    rows = defaultdict(set)
    for chunk in tmp_path.glob(".warmbatch/jobs/*/chunks/*/*"):
        header = read_lines(chunk)[0]
        rows[header["maker"]["worker"]].update(header["rows"])
    assert rows == {"local-0": set(range(1, 24, 2)), "local-1": set(range(0, 24, 2))}
    assert run(ROWS).stats["rows"]["reused"] == 24


@pytest.mark.slow
@needs_two_cores
def test_fp8_is_calibrated_by_one_copy_for_both_and_for_later_workers(run, tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr("warmbatch.local.copies.worker.Copies._log_once", lambda _, level, text: said.append(text))
    data = write_batch(tmp_path / "data.jsonl", [chat(f"Prompt {at}") for at in range(8)])
    fp8 = "--quantize", "fp8", "--min-agreement", 0, "--calibration-data", data
    two = run(ROWS, *fp8, *TWO)
    assert two.status == 0, two.err
    assert [sum(words in text for text in said) for words in ("Calibrating", "of the original's tokens")] == [1, 2]
    one = run(ROWS, *fp8, "--seed", 1)
    assert ("Calibrating" in one.err, one.stats["worker"]["variant"]) == (False, two.stats["worker"]["variant"])


def test_copies_on_a_cpu_divide_its_memory(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    memory = Cpu(WorkerSettings(separate_copies=64), 0).memory()
    assert memory.free <= memory.total // 64


@pytest.mark.parametrize(
    ("cards", "options", "said"),
    [
        (8, {}, ["Using 1 of 8 cards; with --data-parallel 8, `run` starts 8 copies of the model."]),
        (
            8,
            {"tensor_parallel": 4},
            ["Using 4 of 8 cards; with --data-parallel 2, `run` starts 2 copies of the model."],
        ),
        (3, {"tensor_parallel": 2}, []),
        (1, {}, []),
        (8, {"data_parallel": 1}, []),
        (8, {"separate_copies": 8}, []),
        (8, {"device": "cpu"}, []),
        (8, {"task": "auto"}, []),
    ],
    ids=str,
)
def test_idle_cards_are_pointed_out(model_folder, monkeypatch, cards, options, said):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    lines = []
    monkeypatch.setattr(logging.getLogger(on_every_card.__module__), "info", lines.append)
    settings = WorkerSettings(**{"task": "generate"} | options)
    assert (on_every_card(Models(find_model(str(model_folder))), settings), lines) == (settings, said)


@needs_two_cores
def test_doctor_and_plan_speak_of_each_copy(warmbatch, model_folder, tmp_path):
    def doctor(copies):
        found = json.loads(warmbatch("doctor", "--model", model_folder, "--data-parallel", copies, "--json").out)
        return {each["check"]: (each["state"], each["message"]) for each in found}

    state, message = doctor(2)["model"]
    assert (state, "each of the 2 copies" in message) == ("ok", True)
    state, message = doctor(5000)["device"]
    assert (state, "--data-parallel 5000 needs 5000 cores" in message) == ("failed", True)
    batch = write_batch(tmp_path / "batch.jsonl", ROWS)
    planned = warmbatch("plan", batch, "--model", model_folder, "--store", tmp_path / "store", *TWO, "--json")
    assert any("each of the 2 copies" in note for note in json.loads(planned.out)["notes"])


@pytest.mark.parametrize("engine", ["auto", "padded", "vllm"])
@pytest.mark.parametrize("device", ["cuda", "hpu"])
def test_a_fleets_worker_is_one_copy(model_folder, engine, device):
    settings = WorkerSettings(engine=engine, data_parallel=2)
    with pytest.raises(Refused, match="start a worker for each card"):
        resolve_without_device(Models(find_model(str(model_folder))), settings, device)


@pytest.mark.parametrize("command", ["calibrate", "verify"])
def test_commands_that_measure_one_copy_refuse_more(warmbatch, model_folder, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    batch = write_batch(tmp_path / "batch.jsonl", ROWS)
    refused = warmbatch(command, batch, "--model", model_folder, "--store", tmp_path / "store", *TWO)
    assert (refused.status, "Only `run` and `recipe run` start several copies" in refused.err) == (2, True)
