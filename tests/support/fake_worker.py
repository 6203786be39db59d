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

    def check(self, sample):
        pass

    def add(self, samples):
        self.running += samples

    def abort(self, samples):
        self.running = [sample for sample in self.running if sample not in samples]

    def reset(self):
        self.running = []

    def step(self):
        self.before_step(self)
        for sample in self.running:
            sample.append(0)
        finished = [sample for sample in self.running if sample.finished]
        self.running = [sample for sample in self.running if not sample.finished]
        return finished


class EchoProcessor:
    def to_sequences(self, request, today):
        return [Sequence([0], SamplingParams(request.sampling, request.stopping.max_tokens), request.seed)]

    def fits(self, request, today):
        return True

    def to_result(self, request, samples):
        count = len(samples[0].tokens)
        return Success([Answer([Choice(request.prompts[0], "length", count)])], 1, count, 1, 0.0)


def fake_worker(before_step=lambda engine: None, dtype="float32"):
    profile = WorkerProfile("echo", "1", "echo", dtype, "none", {})
    return Worker(EchoEngine(before_step), EchoProcessor(), profile, lambda: DeviceMemory(0, 0, 0, 0))
