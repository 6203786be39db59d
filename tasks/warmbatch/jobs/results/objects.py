"""One row's result as a Python object, which is what the client returns."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Result:
    """One row. It has a text, an embedding, a log-likelihood, a score, a label, tool calls in its line, or an error."""

    custom_id: str | None
    text: str | None  # The text of the first choice.
    finish_reason: str | None
    error: str | None
    line: dict[str, Any] = field(repr=False)  # The whole OpenAI result line, or a table's whole row.
    embedding: list[float] | None = field(default=None, repr=False)  # The vector of the first text.
    log_likelihood: float | None = None  # That of the text in a table's --score column.
    weights: str | None = field(default=None, repr=False)  # The version of the weights that answered, and any variant.
    score: float | None = None  # A cross-encoder's, for the first document.
    label: str | None = None  # A classifier's likeliest.
    probabilities: dict[str, float] | None = field(default=None, repr=False)  # By label, or by choice.
