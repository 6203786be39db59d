"""Copies as real processes around a fake model, on a machine that is said to have three cards."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support.batches import bodies, completion, read_lines, write_batch
from warmbatch.jobs.runner.isolation import count_attempts, read_attempts
from warmbatch.local.copies import worker
from warmbatch.local.workers import worker_process
from warmbatch.storage.addresses import store_at
from warmbatch_worker.startup.copies import Devices

pytestmark = pytest.mark.slow

ROWS = [completion(f"row {at:02}", seed=at, max_tokens=2) for at in range(60)]

IN_EVERY_PROCESS = """
import os, pathlib, signal, time
from support.fake_worker import EchoEngine, fake_worker
from warmbatch.local.copies import worker
from warmbatch.models import resolve
from warmbatch_worker.errors import OutOfMemory, Refused
from warmbatch_worker.startup.copies import Devices

card = os.environ["CUDA_VISIBLE_DEVICES"]


def before_step(engine):
    seeds = [sample.seed for sample in engine.running]
    {before_step}


def finish_one_row(engine):
    sample = engine.running.pop(0)
    while not sample.finished:
        sample.append(0)
    return [sample]


def finish_only_one_row(engine):
    finished = finish_one_row(engine) if engine.running else []
    engine.running = []
    return finished


def die_after_a_new_chunk(engine):
    starts = pathlib.Path({starts!r})
    own_starts = sum(path.read_text() == card for path in starts.iterdir())
    while len(list(starts.parent.glob(".warmbatch/jobs/*/chunks/*/[0-9]*"))) < own_starts:
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


def start_worker(*_):
    pathlib.Path({starts!r}, str(os.getpid())).write_text(card)
    {at_start}
    return fake_worker(before_step)


resolve.start_worker = start_worker
worker.call_in_child = lambda *_: Devices("cuda", 3)
"""


class Machine:
    def __init__(self, folder):
        self._folder = folder
        self._starts = folder / "starts"
        self._starts.mkdir()
        self.plant()

    def plant(self, before_step="", at_start=""):
        code = IN_EVERY_PROCESS.format(before_step=before_step, at_start=at_start, starts=str(self._starts))
        (self._folder / "sitecustomize.py").write_text(code)

    def cards_started(self):
        return sorted(path.read_text() for path in self._starts.iterdir())

    def living_copies(self):
        living = []
        for path in self._starts.iterdir():
            with suppress(psutil.NoSuchProcess):
                if (process := psutil.Process(int(path.name))).status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
        return living


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(__file__).parents[1])]))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,6")
    monkeypatch.setattr(worker, "call_in_child", lambda *_: Devices("cuda", 3))
    machine = Machine(tmp_path)
    yield machine
    assert not machine.living_copies()


def texts(output):
    return [body["choices"][0]["text"] if "choices" in body else None for body in bodies(output)]


def all_but(*failed):
    return [None if at in failed else row["prompt"] for at, row in enumerate(ROWS)]


def test_a_row_that_kills_its_copy_fails_alone_and_the_others_stay_warm(machine, run, output):
    machine.plant("if 47 in seeds: os.kill(os.getpid(), signal.SIGKILL)")
    done = run(ROWS, "--data-parallel", 2)
    assert (done.status, texts(output), done.stats["rows"]["reused"]) == (3, all_but(47), 0), done.err
    assert "The process of copy 1 (CUDA_VISIBLE_DEVICES=5) was killed by signal 9." in done.err
    assert len(machine.cards_started()) == 2 + done.err.count("was killed by signal")
    assert done.stats["failures"][0]["message"].endswith("That happened twice while this row ran alone.")


def test_a_card_on_which_every_row_dies_ends_the_run_although_the_other_answers(machine, run, monkeypatch):
    monkeypatch.setattr(worker_process, "_MAX_DEATHS_WITHOUT_SUCCESS", 2)
    machine.plant(at_start="EchoEngine.step = die_after_a_new_chunk if card == '5' else finish_only_one_row")
    done = run(ROWS, "--data-parallel", 2)
    assert (done.status, "DEVICES=5) was killed by signal 9. That was 2 times without" in done.err) == (1, True)


def test_rows_that_exhaust_memory_on_every_copy_fail_alone(machine, run, output):
    machine.plant("if {3, 25, 47} & set(seeds): raise OutOfMemory('The device ran out of memory.')")
    done = run(ROWS, "--data-parallel", 3)
    assert (done.status, texts(output), machine.cards_started()) == (3, all_but(3, 25, 47), ["5", "6", "7"]), done.err


def test_a_copy_that_is_refused_ends_one_that_is_still_loading(machine, run):
    machine.plant(at_start="if card == '7': signal.pause()\n    raise Refused('This card is too small.')")
    done = run(ROWS, "--data-parallel", 2)
    assert (done.status, done.err.splitlines()[-1]) == (2, "Error: This card is too small.")


@pytest.mark.parametrize(("how", "status", "attempts"), [(signal.SIGINT, 130, 0), (signal.SIGKILL, -9, 1)])
def test_an_interrupted_job_leaves_no_process_and_resumes_with_other_copies(
    machine, run, tmp_path, output, model_folder, how, status, attempts
):
    machine.plant("engine.running = [each for each in engine.running if each.seed % 3 == 0]; time.sleep(0.01)")
    batch = write_batch(tmp_path / "batch.jsonl", ROWS)
    command = [sys.executable, "-m", "warmbatch", "run", batch, "-o", output, "--model", model_folder]
    flags = "--dtype", "float32", "--data-parallel", "2"
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as parent:
        while parent.poll() is None and stored_rows(tmp_path) < 20:
            time.sleep(0.05)
        parent.send_signal(how)
        errors = parent.communicate(timeout=120)[1]  # The copies have the same standard error, so this waits for them.
    assert (parent.returncode, "Traceback" in errors, output.exists()) == (status, False, False), errors
    store = store_at(str(tmp_path / ".warmbatch"))
    (job,) = (path.name for path in tmp_path.glob(".warmbatch/jobs/*"))
    assert (count_attempts(store, job)[0], len(read_attempts(store, job, 0))) == (2 * attempts, attempts)

    machine.plant()
    done = run(ROWS, "--data-parallel", 3)
    assert (done.status, done.stats["rows"]["reused"], texts(output)) == (0, 20, all_but()), done.err
    assert stored_rows(tmp_path) == 60
    assert sum(len(header["rows"]) for header in chunk_headers(tmp_path, "local-2")) == 14  # A third of the rest.


def chunk_headers(folder, worker=None):
    headers = [read_lines(path)[0] for path in folder.glob(".warmbatch/jobs/*/chunks/*/[0-9]*")]
    return [header for header in headers if worker in (None, header["maker"]["worker"])]


def stored_rows(folder):
    return sum(len(header["rows"]) for header in chunk_headers(folder))


def test_the_copies_keep_to_one_budget_and_spend_all_of_it(machine, run):
    """The first copy's rows cost 60 tokens in all, and the second's 300. Neither takes any of the other's."""
    rows = [completion(f"row {at:02}", max_tokens=1 if at < 30 else 9) for at in range(60)]
    machine.plant(at_start="EchoEngine.step = finish_one_row")
    done = run(rows, "--data-parallel", 2, "--token-budget", 200)
    tokens = done.stats["tokens"]["prompt"] + done.stats["tokens"]["completion"]
    assert (done.status, "The token budget is spent" in done.err) == (1, True), done.err
    assert 200 <= tokens < 220


def test_too_many_failures_on_one_copy_stop_them_all(machine, run, output):
    machine.plant("engine.running = []; time.sleep(0.01)")
    done = run(["not JSON"] * 10 + [*ROWS] * 3, "--data-parallel", 2, "--max-failed", 0.01)
    assert (done.status, "Stopped early: 10 of 190 rows failed" in done.err, output.exists()) == (1, True, False)
