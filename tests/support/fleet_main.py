"""`warmbatch` with a model that answers each prompt with itself, and with the faults that a test asks for.

A prompt may hold an order to the engine:

    gate NAME   do not finish until the file NAME is in $GATES
    kill        kill the process
    memory      run out of memory
    hang        never end the step

A model whose name starts with "scribe" is the one in scribe.py, which waits while the file `hold` is in $GATES.

With DEFAULT_ENGINE, it calls its engine by the name in its settings, or by that one. BROKEN_ENGINE names an engine
that does not start, and then one of the faults in `load_engine`.

The variables SKEW, FORMAT, VERSION, STEP_SECONDS, NAN_GATE, FREEZE_BEFORE and DIE_BEFORE are read below.
"""

import os
import signal
import sys
import time
from pathlib import Path

from warmbatch.isolated import pool

if skew := float(os.environ.get("SKEW", 0)):
    true_time = time.time
    time.time = lambda: true_time() + skew

from support.fake_worker import EchoEngine, EchoProcessor
from support.scribe import scribe
from warmbatch.cli import app
from warmbatch.fleet.worker import process
from warmbatch.models import resolve
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch.storage.store.s3 import S3Store
from warmbatch_worker.checkpoints.source import ModelSource
from warmbatch_worker.errors import NotFinite, OutOfMemory, Refused, WarmbatchError, WrongAnswers
from warmbatch_worker.profile import DeviceMemory, WorkerProfile
from warmbatch_worker.worker import Worker

SHORT_TIMINGS = (
    "chunk_seconds=0.1, submit_lease_seconds=2, refresh_seconds=0.5, cleanup_seconds=0.5, timeline_seconds=0.5, "
    "schedule_poll_seconds=0.5"
)


def is_open(gate):
    return Path(os.environ["GATES"], gate).exists()


class ObedientModel(EchoEngine, EchoProcessor):
    def __init__(self, seats):
        super().__init__(before_step=lambda _: None)
        self.seats = seats

    @property
    def has_room(self):
        return len(self.running) < self.seats

    def to_sequences(self, request, today):
        (sample,) = super().to_sequences(request, today)
        sample.prompt = request.prompts[0].split()
        return [sample]

    def step(self):
        time.sleep(float(os.environ.get("STEP_SECONDS", 0.002)))
        if (gate := os.environ.get("NAN_GATE")) and is_open(gate):
            raise NotFinite("The model computed NaN.")
        orders = {word for sample in self.running for word in sample.prompt}
        if "kill" in orders:
            os.kill(os.getpid(), signal.SIGKILL)
        if "memory" in orders:
            raise OutOfMemory("The device ran out of memory.")
        while "hang" in orders:
            time.sleep(1)
        for sample in self.running:
            if "gate" not in sample.prompt or is_open(sample.prompt[-1]):
                sample.append(0)
        finished = [sample for sample in self.running if sample.finished]
        self.running = [sample for sample in self.running if not sample.finished]
        return finished


def load_engine(settings, on_lost):
    """Return the name that the fake engine goes by."""
    if "DEFAULT_ENGINE" not in os.environ:
        return "echo"
    name = os.environ["DEFAULT_ENGINE"] if settings.engine == "auto" else settings.engine
    broken, _, fault = os.environ.get("BROKEN_ENGINE", "").partition(" ")
    if name == broken:
        message = f"The {name} engine is broken."
        if fault == "rank":
            on_lost(WarmbatchError(message))
        raise {"refusal": Refused, "library": OSError, "memory": MemoryError}[fault](message)
    return name


def start_worker(models, settings, cache, on_lost, on_phase, always_check):
    source = models.main
    on_phase("weights")
    while source.name == "slow-to-load" and not is_open("loaded"):
        time.sleep(0.01)
    if source.name == "wrong":
        raise WrongAnswers("The self-check failed; use --hpu-mode lazy.")
    if source.name.startswith("scribe"):
        return scribe(source.name, source.version, may_step=lambda: not is_open("hold"))
    model = ObedientModel(settings.max_num_seqs)
    dtype = "float32" if settings.dtype == "auto" else settings.dtype
    engine = load_engine(settings, on_lost)
    profile = WorkerProfile(source.name, source.version, engine, dtype, "no device", {"weights": 0.5})
    return Worker(model, model, profile, lambda: DeviceMemory(1, 2, 3, 4))


def interrupted(create):
    """Wrap a store's `create` so that the process freezes or dies, once, before it writes a key with a given text."""

    def call(store, key, content):
        for variable, number in (("FREEZE_BEFORE", signal.SIGSTOP), ("DIE_BEFORE", signal.SIGKILL)):
            if (text := os.environ.get(variable)) and text in key:
                del os.environ[variable]
                if controller := os.environ.get("CONTROLLER"):
                    os.kill(int(controller), number)
                signal.raise_signal(number)
        return create(store, key, content)

    return call


def interrupt_writes():
    for kind in (DirectoryStore, S3Store):
        kind.create = interrupted(kind.create)


def interrupt_childrens_writes():
    """Let the same happen in a controller's child processes, and then take the controller along."""
    program = (
        f"import os, runpy, sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}); "
        "from support.fleet_main import interrupt_writes; interrupt_writes(); "
        "os.environ['CONTROLLER'] = str(os.getppid()); "
        "runpy.run_module('warmbatch.isolated.child', run_name='__main__')"
    )
    pool.PROGRAM = ("-c", program)


def main():
    resolve.require = lambda *_: None  # The faked model needs no torch.
    resolve.start_worker = start_worker
    resolve.find_model = lambda name, *_: ModelSource(name, os.environ.get("VERSION", "v1"))
    process.FORMAT = int(os.environ.get("FORMAT", process.FORMAT))
    os.environ.setdefault("WARMBATCH_TIMINGS", SHORT_TIMINGS)
    interrupt_writes()
    if os.environ.get("DIE_BEFORE"):
        interrupt_childrens_writes()
    # A worker that restarts must run this program again, and not the fork server's.
    program = (
        f"import sys; sys.path[0] = {str(Path(__file__).parents[1])!r}; from support.fleet_main import main; main()"
    )
    sys.orig_argv = [sys.executable, "-c", program, *sys.argv[1:]]
    assert "torch" not in sys.modules
    app.main()


if __name__ == "__main__":
    main()
