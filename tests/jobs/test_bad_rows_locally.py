"""Under `run` as on the fleet, a row that exhausts memory, gives NaNs or kills the process fails alone."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from support.batches import completion, read_lines, write_batch
from support.fake_worker import EchoEngine, fake_worker
from warmbatch import Client, Refused, WarmbatchError
from warmbatch.local.jobs import LocalJobOptions, run_job
from warmbatch.local.observer import Observer
from warmbatch.models import resolve
from warmbatch.models.worker_options import WorkerOptions
from warmbatch_worker.errors import NotFinite, OutOfMemory

BAD_SEEDS = {3, 4, 85}
ROWS = [completion(f"row {at}", seed=at, max_tokens=2) for at in range(90)]


@pytest.mark.parametrize("fault", [OutOfMemory("The device ran out of memory."), NotFinite("The model computed NaN.")])
def test_only_the_rows_at_fault_fail(run, output, monkeypatch, fault):
    def before_step(engine):
        if any(sample.seed in BAD_SEEDS for sample in engine.running):
            raise fault

    monkeypatch.setattr(resolve, "start_worker", lambda *_: fake_worker(before_step))
    done = run(ROWS, "--shard-rows", 40)
    codes = [line["response"]["status_code"] for line in read_lines(output)]
    assert (done.status, codes) == (3, [500 if at in BAD_SEEDS else 200 for at in range(90)]), done.err
    assert done.stats["failures"][0]["message"] == f"{fault} That happened twice while this row ran alone."


def test_a_model_that_gives_nans_for_anything_fails_no_row(run, monkeypatch):
    def before_step(engine):
        raise NotFinite("The model computed NaN.")

    monkeypatch.setattr(resolve, "start_worker", lambda *_: fake_worker(before_step))
    assert run(ROWS).status == 1
    monkeypatch.setattr(resolve, "start_worker", lambda *_: fake_worker())
    assert run(ROWS).stats["rows"]["succeeded"] == 90


KILLING_WORKER = """
import os, signal
from support.fake_worker import fake_worker
from warmbatch.models import resolve


def before_step(engine):
    if any(sample.seed == 47 for sample in engine.running):
        {death}


resolve.start_worker = lambda *_: fake_worker(before_step)
"""


@pytest.fixture
def run_with_death(tmp_path, output, model_folder):
    """Return a function that runs the command, with a worker that meets this death at one row in every process."""
    batch = write_batch(tmp_path / "batch.jsonl", ROWS)
    command = [sys.executable, "-m", "warmbatch", "run", batch, "-o", output, "--model", model_folder]
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])

    def call(death):
        (tmp_path / "sitecustomize.py").write_text(KILLING_WORKER.format(death=death))
        variables = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.run([*command, "--shard-rows", "40"], env=variables, capture_output=True, text=True)

    return call


@pytest.mark.slow
@pytest.mark.parametrize(
    ("death", "status", "cause"),
    [("os.kill(os.getpid(), signal.SIGKILL)", -9, "The worker died"), ("1 / 0", 1, "ZeroDivisionError")],
    ids=["killed", "exception"],
)
def test_the_same_command_gets_past_a_row_that_ended_the_process(run_with_death, output, death, status, cause):
    assert run_with_death(death).returncode == status
    again = run_with_death(death)
    assert (again.returncode, "Traceback" in again.stderr) == (3, False), again.stderr
    lines = read_lines(output)
    assert [line["response"]["status_code"] for line in lines] == [500 if at == 47 else 200 for at in range(90)]
    message = lines[47]["response"]["body"]["error"]["message"]
    assert message.startswith(f"Line 48: {cause}")
    assert message.endswith("That happened twice while this row ran alone.")


@pytest.mark.slow
def test_a_worker_that_dies_before_any_row_is_not_started_again(run_with_death):
    run_with_death("os.kill(os.getpid(), signal.SIGKILL)")
    again = run_with_death("pass\nfake_worker = lambda _: os._exit(7)")
    assert (again.returncode, again.stderr.count("Loading")) == (1, 1)
    assert again.stderr.splitlines()[-1] == "Error: The worker's process ended with status 7."


@pytest.mark.slow
def test_a_machine_on_which_every_row_dies_fails_no_row(run_with_death, output):
    everywhere = (
        "pass\nbefore_step = lambda _: os.kill(os.getpid(), signal.SIGTERM if os.getsid(0) == os.getpid() else 9)"
    )
    run_with_death(everywhere)
    again = run_with_death(everywhere)
    assert again.returncode == 1
    assert "killed by signal 15. That was 15 times without an answer" in again.stderr.splitlines()[-1]
    assert run_with_death("pass").returncode == 0
    assert len(read_lines(output)) == 90


def test_a_stopped_run_leaves_no_attempt_and_resumes_without_a_command_line(
    tmp_path, output, model_folder, monkeypatch
):
    class StopAtOnce(Observer):
        def running(self, job):
            monkeypatch.setattr(EchoEngine, "step", lambda engine: job.stop() or [])
            return nullcontext()

    monkeypatch.setattr(resolve, "start_worker", lambda *_: fake_worker())
    batch = write_batch(tmp_path / "batch.jsonl", ROWS)
    arguments = str(batch), str(output), LocalJobOptions(model=str(model_folder), shard_rows=40), WorkerOptions()
    step = EchoEngine.step
    with pytest.raises(WarmbatchError, match="was stopped; run it again"):
        run_job(*arguments, observer=StopAtOnce())
    assert not list(tmp_path.glob(".warmbatch/jobs/*/attempts/*/*"))

    monkeypatch.setattr(EchoEngine, "step", step)
    (statistics,) = run_job(*arguments).statistics
    assert (statistics.rows.succeeded, len(read_lines(output))) == (90, 90)
    status = Client(tmp_path / ".warmbatch").job(statistics.job).status()
    assert (status.state, status.shards.finished, status.ended_at is not None) == ("completed", 3, True)


def test_the_function_overwrites_no_input(tmp_path):
    batch = str(write_batch(tmp_path / "batch.jsonl", ROWS))
    with pytest.raises(Refused, match=r"the input.*`output`"):
        run_job(batch, batch, LocalJobOptions(), WorkerOptions())
