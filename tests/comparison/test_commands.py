"""`calibrate` and `verify` with real engines. No test depends on which is faster."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from support.batches import completion, write_batch
from support.engine_records import store_choice
from support.models.decoders import save_model
from support.workers import with_own_code
from warmbatch.comparison import calibration, trials, verification
from warmbatch.local.workers.worker import InProcessWorker
from warmbatch.models.resolve import exit_on_lost_rank
from warmbatch_worker.errors import WrongAnswers

ROWS = [completion([5, 6, 7 + at], max_tokens=4, ignore_eos=True) for at in range(4)]
ONLY_FOR_PLANNED = completion([5, 6, 7], max_tokens=1, prompt_logprobs=0)
TOO_LONG = completion([5] * 5000, max_tokens=1)


@pytest.fixture
def command(warmbatch, model_folder, tmp_path):
    def call(name, rows, *flags, model=model_folder):
        sample = [write_batch(tmp_path / "sample.jsonl", rows)] if rows else []
        store = "--store", tmp_path / ".warmbatch"
        return warmbatch(name, *sample, "--model", model, "--dtype", "float32", *store, *flags)

    return call


@pytest.fixture
def wrong_engines(monkeypatch):
    """Keep the trials in this process, which saves their imports. The engines put into the set fail the self-check."""
    wrong = set()

    def worker(settings, cache, always_check):
        if settings.engine in wrong:
            raise WrongAnswers("Its answers | differ.\n# Not a heading")
        return InProcessWorker(settings, cache, exit_on_lost_rank, always_check=always_check)

    monkeypatch.setattr(trials, "SubprocessWorker", worker)
    for module in (calibration, verification):
        monkeypatch.setattr(module, "call_in_child", lambda function, *arguments: function(*arguments))
    return wrong


def stored_records(tmp_path):
    return [json.loads(path.read_text()) for path in sorted((tmp_path / ".warmbatch/engines").rglob("*.json"))]


@pytest.mark.slow
def test_verify_tries_each_engine_in_a_process_and_reports_to_a_bucket(command, s3, tmp_path):
    done = command("verify", [*ROWS, ONLY_FOR_PLANNED], "--report", f"{s3.url}/report.json", "--token", "hf_secret")
    assert done.status == 0, done.err
    report = json.loads(s3.content("report.json"))
    figures = {trial["candidate"]["engine"]: trial["figures"] for trial in report["trials"]}
    assert {engine: (own["succeeded"], own["failed"]) for engine, own in figures.items()} == {
        "planned": (5, 0),
        "padded": (4, 1),
    }
    assert all(own["self_check"]["positions"] and own["peak_bytes"] for own in figures.values())
    assert (report["winner"]["engine"], report["is_complete"]) == ("planned", True)
    assert [finding["state"] for finding in report["findings"]] == ["ok"] * 4 + ["skipped"]
    assert ("hf_secret" in json.dumps(report), stored_records(tmp_path)) == (False, [])


def test_the_winner_is_stored_with_the_figures_and_calibrating_again_replaces_it(command, run, wrong_engines, tmp_path):
    first = command("calibrate", [*ROWS, ONLY_FOR_PLANNED])
    assert (first.status, "without FP8: --engine auto now takes the planned engine" in first.err) == (0, True)
    assert "padded: The first row that failed is line 5" in first.out

    wrong_engines.add("planned")
    assert command("calibrate", ROWS, "--limit", 3).status == 0
    record = stored_records(tmp_path)[-1]
    planned, padded = record["trials"]
    assert [each["engine"] for each in record["ranking"]] == ["padded"]
    assert (planned["state"], padded["figures"]["generated_tokens"]) == ("wrong", 12)
    assert run(ROWS).stats["worker"]["engine"] == "padded"


def test_without_a_winner_the_earlier_choice_stays(command, wrong_engines, model_folder, tmp_path):
    store_choice(tmp_path / ".warmbatch", model_folder, "padded")
    wrong_engines.add("planned")
    done = command("calibrate", [TOO_LONG])
    assert (done.status, "no choice was stored" in done.err, len(stored_records(tmp_path))) == (1, True, 1)


def test_an_engine_that_fails_its_check_fails_verify_and_its_words_stay_text(command, wrong_engines, tmp_path):
    wrong_engines.add("planned")
    done = command("verify", ROWS, "--report", tmp_path / "report.md")
    lines = (tmp_path / "report.md").read_text().splitlines()
    assert (done.status, lines[2]) == (1, "Something failed. The winner is the padded engine: --engine padded.")
    assert [line for line in lines if line.startswith("#")] == ["# warmbatch verify", "## Checks", "## Engines"]
    assert [line.split(" | ")[1].split()[0] for line in lines if line.startswith("| p")] == ["FAILED", "passed"]
    assert "    planned: Its answers | differ.\\n# Not a heading" in lines


def test_an_engine_whose_library_does_not_load_leaves_the_other_its_turn(command, wrong_engines, monkeypatch, tmp_path):
    start = trials.SubprocessWorker

    def worker(settings, cache, always_check):
        if settings.engine == "planned":
            raise OSError("libkernels.so: cannot open shared object file")
        return start(settings, cache, always_check)

    monkeypatch.setattr(trials, "SubprocessWorker", worker)
    done = command("verify", ROWS, "--report", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (done.status, [trial["state"] for trial in report["trials"]]) == (1, ["failed", "ran"])
    assert ("libkernels.so" in report["trials"][0]["reason"], report["is_complete"]) == (True, True)


def test_no_choice_is_stored_that_auto_would_not_follow(command, wrong_engines, model_folder, tmp_path):
    own = with_own_code(shutil.copytree(model_folder, tmp_path / "own"))
    done = command("calibrate", ROWS, "--trust-remote-code", "--engine", "planned", model=own)
    assert (done.status, "--engine auto never takes it" in done.out, stored_records(tmp_path)) == (2, True, [])


def test_an_option_for_gaudi_is_not_blamed_on_an_engine(command, wrong_engines):
    done = command("calibrate", ROWS, "--hpu-mode", "graphs")
    assert (done.status, done.out.count("--hpu-mode is for Gaudi, and the device is cpu")) == (2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["calibrate", "verify"])
def test_an_interruption_does_not_promise_that_the_command_resumes(name, model_folder, tmp_path):
    os.mkfifo(sample := tmp_path / "sample.jsonl")
    command = [sys.executable, "-m", "warmbatch", name, sample, "--model", model_folder, "--store", tmp_path / "store"]
    # Opening the pipe waits until the command reads it, by when that handles signals.
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process, sample.open("w"):
        process.send_signal(signal.SIGTERM)
        assert (process.stderr.read().strip(), process.wait()) == ("Interrupted.", 143)


def test_a_table_is_a_sample_too_and_an_engine_that_lacks_its_task_is_skipped(command, wrong_engines, tmp_path):
    (table := tmp_path / "texts.csv").write_text(f"text\nfirst text\n{'long ' * 3000}\n")
    done = command("verify", None, table, "--score", "text", "--report", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (done.status, [trial["state"] for trial in report["trials"]]) == (3, ["ran", "skipped"])


def test_the_planned_engine_is_skipped_for_a_model_that_fails_its_trial(command, wrong_engines, tmp_path):
    model = save_model(tmp_path / "bloom", variant="bloom")
    done = command("verify", ROWS, "--report", tmp_path / "report.json", model=model)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (done.status, [trial["state"] for trial in report["trials"]]) == (0, ["skipped", "ran"])


def test_without_the_device_verify_reports_that_and_tries_nothing(command, wrong_engines, tmp_path):
    done = command("verify", ROWS, "--device", "hpu", "--report", tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert (done.status, "install Intel's Gaudi software" in report, "## Engines" in report) == (1, True, False)


@pytest.mark.parametrize(
    ("name", "rows", "flags", "said"),
    [
        ("verify", None, [], "Name the input once"),
        ("verify", ROWS, ["--report", "sample.jsonl"], "must be different files"),
        ("verify", ROWS, ["--rounds", 0], "from 1 to 9"),
        ("calibrate", None, ["absent.jsonl"], "absent.jsonl"),
        ("calibrate", None, ["--limit", 5], "--limit is for a sample"),
        ("calibrate", ROWS, ["--temperature", 1], "is for tables"),
        ("calibrate", ROWS, ["--engine", "vllm"], "never takes vllm"),
    ],
)
def test_what_is_wrong_is_refused_before_any_engine_starts(command, tmp_path, monkeypatch, name, rows, flags, said):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trials, "SubprocessWorker", lambda *_, **__: pytest.fail("an engine was started"))
    refused = command(name, rows, *flags)
    assert (refused.status, said in refused.err) == (2, True), refused.err


def test_without_a_sample_calibrate_measures_fp8_and_chooses_nothing(command, tmp_path):
    done = command("calibrate", None, "--min-agreement", 0)
    assert done.status == 0, done.err
    assert [folder.name for folder in (tmp_path / ".warmbatch" / "cache").iterdir()] == ["fp8"]
