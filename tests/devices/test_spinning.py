"""The parts by which OpenMP's threads stop spinning on a busy machine. `python bench busy` shows the effect."""

import os
import subprocess
import sys

import psutil
import pytest

from support.batches import answers, completion
from warmbatch_worker.devices import spinning

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP spins so long")


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def test_torchs_openmp_holds_the_sleeping_team():
    before = thread_ids()
    with spinning.sleeping_team(5):
        assert len(thread_ids() - before) >= 5


def test_another_process_makes_the_machine_busy_only_if_no_core_is_spare():
    load = spinning.Load(threads=len(psutil.Process().cpu_affinity()))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            assert any(load.wait_and_check_busy() for _ in range(300))
            load.threads = 0
            assert not all(load.wait_and_check_busy() for _ in range(300))
        finally:
            busy.kill()


@pytest.mark.slow
def test_a_run_on_two_threads_that_may_spin_gives_the_same_answers(run, tmp_path, output, model_folder):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    rows = [completion(f"Row {number}", temperature=1.0, logprobs=1) for number in range(8)]
    assert run(rows).status == 0
    files = tmp_path / "batch.jsonl", "-o", tmp_path / "two.jsonl", "--store", tmp_path / "two"
    flags = "--model", model_folder, "--dtype", "float32", "--threads", "2"
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_", "NUMBA_"))}
    subprocess.run([sys.executable, "-m", "warmbatch", "run", *files, *flags], env=variables, check=True)
    assert answers(tmp_path / "two.jsonl") == answers(output)
