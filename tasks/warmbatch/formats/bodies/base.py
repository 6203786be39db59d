"""What the bodies of all endpoints share: OpenAI's fields, vLLM's additions, and the `Request` that they mean."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, Field

from warmbatch.formats.bodies.constraints import ConstraintFields
from warmbatch.formats.bodies.fields import (
    Alternatives,
    Count,
    Integer,
    Penalty,
    Phrases,
    Probability,
    Samples,
    Strict,
    TokenIds,
    integer_key,
    whole,
)
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Encoding, Prompt, Reporting, Request, Sampling, Stopping

MAX_SAMPLES = 16_384  # Prompts times samples, in one row.

# Fields that cannot change the answer.
HARMLESS = frozenset(
    [
        "guided_decoding_backend",
        "max_tool_calls",  # It limits OpenAI's own tools, and not functions.
        "metadata",
        "prediction",
        "priority",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "store",
        "stream",
        "stream_options",
        "user",
        "user_security_context",
    ]
)
# Fields that an endpoint may lack, with the values that ask for nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "best_of": (1,),
    "context_management": ([],),
    "data_sources": ([],),
    "detokenize": (True,),
    "early_stopping": (False,),
    "echo": (False,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "frequency_penalty": (0,),
    "function_call": ("none",),
    "functions": ([],),
    "include_reasoning": (True,),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "mm_processor_kwargs": ({},),
    "modalities": (["text"],),
    "n": (1,),
    "parallel_tool_calls": (True, False),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True, False),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
}


Part = TypeVar("Part", Sampling, Stopping, Encoding, Reporting)


class Body(Strict):
    """A request's body. A field that is named as one in a part of `Request` goes there as it is."""

    # Other endpoints' names for its fields, by which an error can say what the field is called here.
    own_names: ClassVar[dict[str, str]] = {}

    model: str | None = None
    add_special_tokens: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**31), BeforeValidator(whole)] | None = None
    truncation_side: Literal["left", "right"] = "left"

    def request(self, default_seed: int) -> Request:
        """Return what the body asks of the model, or raise `BadRequest`. Its own seed comes before the default."""
        raise NotImplementedError

    def has_hints(self) -> bool:
        """Return whether it has fields that a model is free to ignore."""
        return False

    def echoed_fields(self) -> dict[str, Any] | None:
        """Return the fields that its response repeats, if its endpoint does so."""
        return None

    def _encoding(self) -> Encoding:
        if self.truncate_prompt_tokens == 0:
            raise BadRequest(
                "`truncate_prompt_tokens` must be at least 1, or -1 for all that fit.", "truncate_prompt_tokens"
            )
        return self._part(Encoding)

    def _part(self, kind: type[Part], **overrides: Any) -> Part:
        """Return a part of `Request`, filled from the fields that have the same names."""
        fields = vars(self)
        given = {name: fields[name] for name in kind.__struct_fields__ if fields.get(name) is not None}
        return kind(**given | overrides)


class TextBody(Body, ConstraintFields):
    """The fields that chat and completions both have."""

    n: Samples = 1
    seed: Integer = -1
    cache_salt: str = ""

    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Probability = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31), BeforeValidator(whole)] = 0
    min_p: Probability = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    logit_bias: dict[Annotated[int, BeforeValidator(integer_key)], Annotated[float, Field(ge=-100, le=100)]] | None = (
        None
    )
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1)] | None = None
    bad_words: Phrases | None = None

    max_tokens: Count | None = None
    min_tokens: Count = 0
    stop: Phrases | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False

    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    skip_special_tokens: bool = True

    def _request(
        self,
        prompts: list[Prompt],
        default_seed: int,
        stopping: Stopping,
        reporting: Reporting,
        best_of: int | None = None,
    ) -> Request:
        if stopping.max_tokens is not None and self.min_tokens > stopping.max_tokens:
            raise BadRequest(f"`min_tokens` is above `max_tokens`, {stopping.max_tokens}; lower it.", "min_tokens")
        if constraint := self.constraint():
            self._check_ends_by_grammar()
        if len(prompts) * (best_of or self.n) > MAX_SAMPLES:
            raise BadRequest(f"A row may ask for {MAX_SAMPLES:,} answers, prompts times `n`; split it.", "prompt")
        return Request(
            prompts=prompts,
            seed=default_seed if self.seed == -1 else self.seed,
            n=self.n,
            best_of=best_of,
            cache_salt=self.cache_salt,
            sampling=self._part(Sampling, top_k=max(0, self.top_k)),
            stopping=stopping,
            encoding=self._encoding(),
            reporting=reporting,
            constraint=constraint,
        )

    def _check_ends_by_grammar(self) -> None:
        for name in ("stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output"):
            if getattr(self, name):
                message = f"`{name}` could end an answer that breaks its constraint or a tool call; remove it."
                raise BadRequest(message, name, "unsupported_value")


def as_prompts(value: Any, field: str = "prompt") -> list[Prompt]:
    """Return one prompt or several as a list. Each is a text or a list of token ids."""

    def is_prompt(item: Any) -> bool:
        is_token_ids = isinstance(item, list) and all(type(token) is int and 0 <= token < 2**31 for token in item)
        return isinstance(item, str) or (is_token_ids and bool(item))

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and value and all(map(is_prompt, value)):
        return value
    raise BadRequest(f"`{field}` must be a string, a list of token ids, or a list of either that is not empty.", field)
