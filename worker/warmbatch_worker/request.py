"""What a row asks of the model, in no file format."""

import json
from typing import Any, Literal

from msgspec import field
from msgspec.structs import replace

from warmbatch_worker.record import Record


class Image(Record, frozen=True):
    """An image within a message's text. Whoever creates a job reads it, and a worker is given its bytes."""

    message: int  # Which message has it,
    offset: int  # and how many characters of that message's text come before it.
    address: str = ""  # Where it is, until it has been read.
    digest: str = ""  # The SHA-256 of its bytes.
    width: int = 0  # In pixels, once it is upright.
    height: int = 0
    size: int = 0  # In bytes.
    data: bytes = b""


class Chat(Record, frozen=True):
    messages: list[dict[str, Any]]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    may_be_plain: bool = False  # A model without a chat template gets the messages' text instead of failing the row.
    images: list[Image] = field(default_factory=list)  # In the order in which the messages have them.


Prompt = Chat | str | list[int]


class Sampling(Record, frozen=True):
    """How the next token is chosen. A new field also needs its effect in `engines/sampler.py`."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token.
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] = field(default_factory=list)


class Stopping(Record, frozen=True):
    """When an answer ends."""

    max_tokens: int | None = None  # None runs to the end of the context.
    shrink_to_fit: bool = False  # Lower `max_tokens` to the room that is left, instead of failing the row.
    min_tokens: int = 0
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False


class Encoding(Record, frozen=True):
    """How prompts become tokens."""

    add_special_tokens: bool = False
    truncate_prompt_tokens: int | None = None  # -1 keeps as many as fit.
    truncation_side: Literal["left", "right"] = "left"
    # For a prompt that is a string: the [start, end) character ranges within which control tokens count.
    # Outside them, the spelling of a control token is text. None means everywhere, but for an encoder nowhere.
    control_spans: list[tuple[int, int]] | None = None


class Reporting(Record, frozen=True):
    """What comes back beside the text. A count of log-probabilities is of alternatives; None asks for no scores."""

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    echo: bool = False
    return_token_ids: bool = False
    skip_special_tokens: bool = True

    @property
    def prompt_alternatives(self) -> int | None:
        """The prompt's counterpart of `logprobs`. An echoed prompt is scored like the answer."""
        return self.logprobs if self.echo and self.prompt_logprobs is None else self.prompt_logprobs

    def entries(self, prompt_tokens: int, answer_tokens: int) -> int:
        """Return how many scores and repeated prompt tokens come with one answer."""
        count = 0
        if self.prompt_alternatives is not None:
            count += prompt_tokens * (1 + self.prompt_alternatives)
        elif self.echo or self.return_token_ids:
            count += prompt_tokens
        if self.logprobs is not None:
            count += answer_tokens * (1 + self.logprobs)
        return count


class Constraint(Record, frozen=True):
    kind: Literal["json", "regex", "choice", "grammar"]
    text: str  # A schema and a list of choices are in JSON.
    whitespace: str | None = None  # A pattern for either side of JSON's commas and colons.


class Tools(Record, frozen=True):
    functions: list[dict[str, Any]]
    choice: Literal["auto", "required"] = "auto"
    name: str | None = None  # The function that must be called.
    parallel: bool = True
    allowed: list[str] | None = None  # The functions that may be called. The model is shown all of them.


class Chunking(Record, frozen=True):
    """How a text is split into chunks, each of which gets a vector."""

    tokens: int  # The most in a chunk, with the model's prompt and special tokens.
    overlap: int = 0  # The most tokens that a chunk repeats from the one before.


class Embedding(Record, frozen=True):
    dimensions: int | None = None
    as_base64: bool = False
    prompt_name: str | None = None
    prompt_prefix: str | None = None
    chunking: Chunking | None = None


class Reranking(Record, frozen=True):
    """Asks a cross-encoder how well each prompt, which is a document, answers its query."""

    queries: list[str]  # One for all the documents, or one for each.
    query_spans: list[tuple[int, int]] | None = None  # For the queries, what `control_spans` is for the documents.
    use_activation: bool = True  # Without it, a score is the model's logit.
    top_n: int | None = None  # If set, the reply ranks the documents and keeps this many, or with 0 all.
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None
    truncated_text: Literal["longer", "query", "document"] = "longer"  # Which text gives way in a pair that is cut.


class Request(Record, frozen=True):
    prompts: list[Prompt]
    seed: int
    n: int = 1
    best_of: int | None = None
    cache_salt: str = ""
    sampling: Sampling = Sampling()
    stopping: Stopping = Stopping()
    encoding: Encoding = Encoding()
    reporting: Reporting = Reporting()
    constraint: Constraint | None = None
    tools: Tools | None = None
    thinking_budget: int | None = None
    embedding: Embedding | None = None  # If set, the row asks for a vector of each prompt, and for no text.
    reranking: Reranking | None = None
    classifies: bool = False  # The row asks for each prompt's label, and for no text.
    adapter: str = ""  # The name of one of the worker's LoRA adapters.
    continuation: str | None = None  # If set, the row asks how likely this text is after the prompt.
    reports_probabilities: bool = False  # The row also asks how likely each of its constraint's choices is.

    @property
    def task(self) -> Literal["generate", "embed", "rerank", "classify"]:
        if self.embedding:
            return "embed"
        if self.reranking:
            return "rerank"
        return "classify" if self.classifies else "generate"

    @property
    def images(self) -> list[Image]:
        """The images of its chat. A request that is a chat has only that one prompt."""
        prompt = self.prompts[0]
        return prompt.images if isinstance(prompt, Chat) else []

    def with_images(self, images: list[Image]) -> "Request":
        chat = self.prompts[0]
        return replace(self, prompts=[replace(chat, images=images)]) if isinstance(chat, Chat) else self

    @property
    def is_constrained(self) -> bool:
        return bool(self.constraint or self.tools)

    @property
    def scored_choices(self) -> list[str]:
        """The distinct choices of a request that reports their probabilities."""
        assert self.constraint
        return list(dict.fromkeys(json.loads(self.constraint.text)))

    @property
    def samples_per_prompt(self) -> int:
        return self.best_of or self.n
