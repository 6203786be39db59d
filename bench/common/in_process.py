"""A warm worker in this process, for benchmarks that change one thing about it between rounds."""

import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from warmbatch.formats.bodies.chat import ChatBody
from warmbatch.formats.bodies.validation import check_body
from warmbatch.models.resolve import warm_up
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.loading.quantization.calibration import run_to_end
from warmbatch_worker.worker import Worker


def start(model: str | Path, **flags: object) -> Worker:
    chosen = WorkerOptions(**flags)
    with tempfile.TemporaryDirectory() as folder:
        return warm_up(chosen.find_models(str(model)), chosen.settings(), DirectoryStore(Path(folder)))


def run(worker: Worker, bodies: list[dict], adapters: tuple[str, ...] = ("",)) -> tuple[float, list]:
    """The seconds and the sequences, from an empty cache. Rows take the adapters in turn."""
    worker.engine.reset()
    requests = [
        replace(check_body(ChatBody, body).request(at), adapter=adapters[at % len(adapters)])
        for at, body in enumerate(bodies)
    ]
    sequences = [sequence for request in requests for sequence in worker.processor.to_sequences(request, 0.0)]
    began = time.perf_counter()
    run_to_end(worker.engine, sequences)
    return time.perf_counter() - began, sequences
