"""A model that costs nothing, for the benchmarks of everything around it."""

from warmbatch.models import resolve
from warmbatch_worker.checkpoints.source import ModelSource
from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.profile import DeviceMemory, WorkerProfile
from warmbatch_worker.request import Request
from warmbatch_worker.result import Answer, Choice, Success
from warmbatch_worker.worker import Worker


class InstantModel:
    """An engine and a processor in one. It finishes 256 rows a step."""

    def __init__(self) -> None:
        self.waiting: list[Sequence] = []

    @property
    def has_room(self) -> bool:
        return len(self.waiting) < 512

    def to_sequences(self, request: Request, today: float) -> list[Sequence]:
        return [Sequence([0], SamplingParams(request.sampling, 1), request.seed)]

    def to_result(self, request: Request, sequences: list[Sequence]) -> Success:
        return Success([Answer([Choice("This ticket is about billing.", "stop", 7)])], 40, 7, 12, 0.0)

    def check(self, sequence: Sequence) -> None:
        pass

    def add(self, sequences: list[Sequence]) -> None:
        self.waiting += sequences

    def step(self) -> list[Sequence]:
        finished, self.waiting = self.waiting[:256], self.waiting[256:]
        return finished

    def abort(self, sequences: list[Sequence]) -> None:
        aborted = set(sequences)
        self.waiting = [sequence for sequence in self.waiting if sequence not in aborted]


def worker_with(model: InstantModel) -> Worker:
    profile = WorkerProfile("fake", "1", "fake", "none", "none", {}, context=8192)
    return Worker(model, model, profile, lambda: DeviceMemory(0, 0, 0, 0))


def use_for_every_name(model: InstantModel) -> None:
    """Make this process's commands serve the model, instead of loading one."""
    resolve.find_model = lambda name, *_: ModelSource(name, "1")
    resolve.start_worker = lambda *_: worker_with(model)
