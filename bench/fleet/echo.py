"""`warmbatch` with a model that answers each prompt with itself, so that every row can be checked."""

from common.fake_model import InstantModel, use_for_every_name
from warmbatch.cli import app
from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.request import Chat, Request
from warmbatch_worker.result import Answer, Choice, Success

MODEL = "fake"


class EchoModel(InstantModel):
    def to_result(self, request: Request, sequences: list[Sequence]) -> Success:
        prompt = request.prompts[0]
        text = prompt.messages[-1]["content"] if isinstance(prompt, Chat) else prompt
        return Success([Answer([Choice(text, "stop", 1)])], 1, 1, 1, 0.0)


if __name__ == "__main__":
    use_for_every_name(EchoModel())
    app.main()
