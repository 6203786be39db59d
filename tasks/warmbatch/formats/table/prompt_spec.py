"""The prompt spec, which says how a job makes a request of each row of its table."""

from typing import Any, Literal

from msgspec import field

from warmbatch_worker.record import Record

MAX_TOKENS = 512
TEMPERATURE = 0.0
MODEL_COLUMN = "model"


class PromptSpec(Record, frozen=True):
    """The encoded spec is part of the input's digest, so the order of its fields must not change."""

    prompt: str | None = None
    system: str | None = None
    messages: str | None = None  # This and the next three name columns.
    embed: str | None = None
    id_column: str | None = None
    truncate: str | None = None
    raw: bool = False
    body: dict[str, Any] = field(default_factory=dict)  # A Batch row's other fields, with our defaults written out.
    score: str | None = None  # The column whose likelihood is asked for, instead of an answer.
    adapters: tuple[str, ...] = ()  # With any, each row chooses one in its column `model`.

    @property
    def task(self) -> Literal["generate", "embed", "score"]:
        if self.embed:
            return "embed"
        return "score" if self.score else "generate"

    @property
    def endpoint(self) -> str:
        """Return the endpoint that the Batch API reports for the job."""
        if self.embed:
            return "/v1/embeddings"
        return "/v1/completions" if self.raw else "/v1/chat/completions"

    @property
    def json_schema(self) -> Any:
        return self.body.get("structured_outputs", {}).get("json")
