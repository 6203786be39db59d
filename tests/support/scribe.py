"""A worker without a model, for recipes. It answers with its prompt, in which it fills these in by the row's seed:

    <word>    eight random letters
    <digit>   0 to 9

An answer with "cut" in it is cut off, and a prompt with "refuse" fails. Under a choice it picks one at random.
A text's vector counts its letters.
"""

import random
import re
import string
import time
from array import array

from support.fake_worker import EchoEngine
from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.profile import DeviceMemory, WorkerProfile
from warmbatch_worker.result import Answer, Choice, Success
from warmbatch_worker.worker import Worker

TOKENS = 10  # Of a prompt, and of each answer.


def prompt_of(request):
    prompt = request.prompts[0]
    return prompt if isinstance(prompt, str) else prompt.messages[-1]["content"]


def answer_to(request, number):
    chance = random.Random(request.seed * 128 + number)
    if request.constraint and request.constraint.kind == "choice":
        return Choice(chance.choice(re.findall(r"-?\d+", request.constraint.text)), "stop", TOKENS)
    fillings = {"word": (string.ascii_lowercase, 8), "digit": (string.digits, 1)}

    def fill(match):
        letters, count = fillings[match[1]]
        return "".join(chance.choices(letters, k=count))

    text = re.sub("<(word|digit)>", fill, prompt_of(request))
    return Choice(text, "length" if re.search(r"\bcut\b", text) else "stop", TOKENS)


class Scribe(EchoEngine):
    def __init__(self, may_step, asked):
        super().__init__(before_step=None)
        self.may_step, self.asked = may_step, asked

    def step(self):
        if not self.may_step():
            time.sleep(0.01)
            return []
        finished, self.running = self.running, []
        return finished

    def to_sequences(self, request, today):
        self.asked(request)
        if "refuse" in prompt_of(request):
            raise BadRequest("The model refuses it.")
        return [Sequence([0], SamplingParams(request.sampling, 1), request.seed)]

    def to_result(self, request, sequences):
        if request.embedding:
            vector = array("f", map(prompt_of(request).lower().count, string.ascii_lowercase))
            return Success([Answer([], embedding=vector.tobytes())], TOKENS, 0, TOKENS, 0.0)
        choices = [answer_to(request, number) for number in range(request.n)]
        return Success([Answer(choices)], TOKENS, TOKENS * request.n, TOKENS, 0.0)


def scribe(name, version, may_step=lambda: True, asked=lambda request: None):
    model, profile = Scribe(may_step, asked), WorkerProfile(name, version, "scribe", "float32", "no device", {})
    return Worker(model, model, profile, lambda: DeviceMemory(1, 2, 3, 4))
