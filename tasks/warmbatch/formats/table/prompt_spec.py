"""The prompt spec, which says how a job makes a request of each row of its table."""

from typing import Any, Literal

from msgspec import field

from warmbatch_worker.record import Record
from warmbatch_worker.request import Chunking

MAX_TOKENS = 512
TEMPERATURE = 0.0
MODEL_COLUMN = "model"
_ENCODER_ENDPOINTS = {"embed": "/v1/embeddings", "rerank": "/v1/score", "classify": "/classify"}  # vLLM's names.


class PromptSpec(Record, frozen=True):
    """The encoded spec is part of the input's digest, so the order of its fields must not change."""

    prompt: str | None = None
    system: str | None = None
    messages: str | None = None  # This and the next three name columns. `embed` may be a template instead.
    embed: str | None = None
    id_column: str | None = None
    truncate: str | None = None
    raw: bool = False
    body: dict[str, Any] = field(default_factory=dict)  # A Batch row's other fields, with our defaults written out.
    score: str | None = None  # The column whose likelihood is asked for, instead of an answer.
    adapters: tuple[str, ...] = ()  # With any, each row chooses one in its column `model`.
    rerank: tuple[str, str] | None = None  # The query and the document. These and `classify` are given as `embed` is.
    classify: str | None = None
    chunking: Chunking | None = None
    images: tuple[str, ...] = ()  # The columns whose images come before the prompt.
    probabilities: bool = False  # Each row also gets the probabilities of the body's choices.
    output_column: str | None = None

    @property
    def task(self) -> Literal["generate", "score", "embed", "rerank", "classify"]:
        if self.embed:
            return "embed"
        if self.rerank:
            return "rerank"
        if self.classify:
            return "classify"
        return "score" if self.score else "generate"

    @property
    def encoder_texts(self) -> tuple[str, ...]:
        """The column or the template of each text that an encoder reads. A job that generates has none."""
        return self.rerank or tuple(filter(None, (self.embed, self.classify)))

    @property
    def endpoint(self) -> str:
        """Return the endpoint that the Batch API reports for the job."""
        if self.encoder_texts:
            return _ENCODER_ENDPOINTS[self.task]
        return "/v1/completions" if self.raw else "/v1/chat/completions"

    @property
    def json_schema(self) -> Any:
        return self.body.get("structured_outputs", {}).get("json")

    @property
    def choices(self) -> list[str]:
        choices: list[str] = self.body.get("structured_outputs", {}).get("choice", [])
        return choices

    @property
    def samples(self) -> int | None:
        """How many rows of the output each row gets, if the user has asked for that."""
        return self.body.get("n")
