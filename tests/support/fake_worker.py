"""A worker without a model: it answers each prompt with itself, a token a step."""

from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.profile import DeviceMemory, WorkerProfile
from warmbatch_worker.result import Answer, Choice, Success
from warmbatch_worker.worker import Worker


class EchoEngine:
    has_room = True

    def __init__(self, before_step):
        self.running = []
        self.before_step = before_step

    def check(self, sequence):
        pass

    def add(self, sequences):
        self.running += sequences

    def abort(self, sequences):
        self.running = [sequence for sequence in self.running if sequence not in sequences]

    def reset(self):
        self.running = []

    def step(self):
        self.before_step(self)
        for sequence in self.running:
            sequence.append(0)
        finished = [sequence for sequence in self.running if sequence.finished]
        self.running = [sequence for sequence in self.running if not sequence.finished]
        return finished


class EchoProcessor:
    def to_sequences(self, request, today):
        return [Sequence([0], SamplingParams(request.sampling, request.stopping.max_tokens), request.seed)]

    def fits(self, request, today):
        return True

    def to_result(self, request, sequences):
        count = len(sequences[0].tokens)
        return Success([Answer([Choice(request.prompts[0], "length", count)])], 1, count, 1, 0.0)


def fake_worker(before_step=lambda engine: None, dtype="float32"):
    profile = WorkerProfile("echo", "1", "echo", dtype, "none", {})
    return Worker(EchoEngine(before_step), EchoProcessor(), profile, lambda: DeviceMemory(0, 0, 0, 0))
