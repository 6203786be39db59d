"""The parts by which OpenMP's threads stop spinning on a busy machine. bench/busy.py shows the effect."""

import subprocess
import sys

import psutil
import pytest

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
