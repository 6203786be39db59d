"""`warmbatch` with a model that answers each prompt with itself, so that every row can be checked."""

from warmbatch.cli import app
from warmbatch.models import resolve
from warmbatch_worker.checkpoints.source import ModelSource
from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.profile import DeviceMemory, WorkerProfile
from warmbatch_worker.request import Chat, Request
from warmbatch_worker.result import Answer, Choice, Success
from warmbatch_worker.worker import Worker

MODEL = "echo"


class EchoModel:
    """An engine and a processor in one."""

    def __init__(self) -> None:
        self.waiting: list[Sequence] = []

    @property
    def has_room(self) -> bool:
        return len(self.waiting) < 512

    def to_sequences(self, request: Request, today: float) -> list[Sequence]:
        return [Sequence([0], SamplingParams(request.sampling, 1), request.seed)]

    def to_result(self, request: Request, sequences: list[Sequence]) -> Success:
        prompt = request.prompts[0]
        text = prompt.messages[-1]["content"] if isinstance(prompt, Chat) else prompt
        return Success([Answer([Choice(text, "stop", 1)])], 1, 1, 1, 0.0)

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


if __name__ == "__main__":
    model, profile = EchoModel(), WorkerProfile(MODEL, "1", "echo", "none", "none", {})
    resolve.find_model = lambda name, *_: ModelSource(name, "1")
    resolve.start_worker = lambda *_: Worker(model, model, profile, lambda: DeviceMemory(0, 0, 0, 0))
    app.main()
