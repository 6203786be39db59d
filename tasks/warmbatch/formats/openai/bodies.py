"""The bodies of OpenAI's chat, completions and embeddings, with vLLM's additions, and the `Request` each means."""

from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

from msgspec.structs import replace
from pydantic import BeforeValidator, ConfigDict, Field

from warmbatch.formats.openai.constraints import ConstraintFields, ToolFields
from warmbatch.formats.openai.fields import (
    Alternatives,
    Count,
    Integer,
    Penalty,
    Phrases,
    Samples,
    Share,
    Strict,
    TokenIds,
    Verbosity,
    integer_key,
    whole,
)
from warmbatch.validation.json_text import parse_json
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Chat, Embedding, Encoding, Prompt, Reporting, Request, Sampling, Stopping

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
    """Fields named as in a part of `Request` go there as they are."""

    model: str | None = None
    add_special_tokens: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**31), BeforeValidator(whole)] | None = None
    truncation_side: Literal["left", "right"] = "left"

    def request(self, default_seed: int) -> Request:
        raise NotImplementedError

    def has_hints(self) -> bool:
        """Whether it has fields that a model is free to pay no heed to."""
        return False

    def settings(self) -> dict[str, Any] | None:
        """Those that its answer repeats."""
        return None

    def _encoding(self) -> Encoding:
        if self.truncate_prompt_tokens == 0:
            raise BadRequest(
                "`truncate_prompt_tokens` must be at least 1, or -1 for all that fit.", "truncate_prompt_tokens"
            )
        return self._part(Encoding)

    def _part(self, kind: type[Part], **overrides: Any) -> Part:
        fields = vars(self)
        given = {name: fields[name] for name in kind.__struct_fields__ if fields.get(name) is not None}
        return kind(**given | overrides)


class TextBody(Body, ConstraintFields):
    """What chat and completions both take."""

    n: Samples = 1
    seed: Integer = -1
    cache_salt: str = ""

    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Share = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31), BeforeValidator(whole)] = 0
    min_p: Share = 0.0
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


class Message(Strict):
    # Templates read further keys, such as `name` and `tool_call_id`.
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None
    tool_calls: list[dict[str, Any]] | None = None

    def for_template(self, place: str) -> dict[str, Any]:
        extra = {key: value for key, value in (self.model_extra or {}).items() if value is not None}
        if "audio" in extra:
            raise BadRequest(f"`{place}.audio` is not supported; only text is.", f"{place}.audio", "unsupported_value")
        if self.tool_calls:
            extra["tool_calls"] = [_with_parsed_arguments(call) for call in self.tool_calls]
        may_be_silent = self.role == "assistant" and extra.keys() & {"tool_calls", "function_call", "refusal"}
        content = extra.get("refusal", "") if not self.content and may_be_silent else self.content
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": _text_of(content, f"{place}.content"), **extra}


def _text_of(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise BadRequest(f"`{place}` must be a string or a list of text parts.", place)
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(kind, str) and kind not in ("text", "refusal"):
            raise BadRequest(
                f"`{place}` has a part of type `{kind[:40]}`; only text is supported.", place, "unsupported_value"
            )
        if not isinstance(kind, str) or not isinstance(part.get(kind), str):
            raise BadRequest(f'Each part of `{place}` must look like {{"type": "text", "text": "..."}}.', place)
    return "\n".join(part[part["type"]] for part in content)


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI has a call's arguments as a JSON string, and chat templates expect the object."""
    with suppress(KeyError, TypeError, BadRequest):
        return call | {"function": call["function"] | {"arguments": parse_json(call["function"]["arguments"])}}
    return call


class ChatBody(TextBody, ToolFields):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, str]] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    verbosity: Verbosity | None = None
    thinking_token_budget: Count | None = None

    def has_hints(self) -> bool:
        has_names = any(
            (message.model_extra or {}).get("name")
            for message in self.messages
            if message.role not in ("tool", "function")
        )
        return has_names or self.verbosity is not None or self.reasoning_effort not in (None, "none")

    def request(self, default_seed: int) -> Request:
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        if getattr(self, limit) == 0:
            raise BadRequest(f"`{limit}` must be at least 1.", limit)
        if self.top_logprobs and not self.logprobs:
            raise BadRequest("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            message = "`continue_final_message` and `add_generation_prompt` cannot both be true."
            raise BadRequest(message, "continue_final_message")
        variables = (self.chat_template_kwargs or {}) | ({"documents": self.documents} if self.documents else {})
        if self.reasoning_effort == "none":
            variables["enable_thinking"] = False
        chat = Chat(
            messages=[message.for_template(f"messages[{at}]") for at, message in enumerate(self.messages)],
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            template_variables=variables,
            reasoning_effort=None if self.reasoning_effort == "none" else self.reasoning_effort,
        )
        stopping = self._part(Stopping, max_tokens=getattr(self, limit))
        reporting = self._part(Reporting, logprobs=self.top_logprobs if self.logprobs else None)
        request = self._request([chat], default_seed, stopping, reporting)
        if tools := self.callable_tools(request.constraint):
            self._check_ends_by_grammar()
        # Not every template heeds the switch, so the thinking is also closed as soon as it opens.
        budget = 0 if variables.get("enable_thinking") is False else self.thinking_token_budget
        return replace(request, tools=tools, thinking_budget=budget)


def _as_prompts(value: Any, field: str = "prompt") -> list[Prompt]:
    def is_prompt(item: Any) -> bool:
        ids = isinstance(item, list) and all(type(token) is int and 0 <= token < 2**31 for token in item)
        return isinstance(item, str) or (ids and bool(item))

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and value and all(map(is_prompt, value)):
        return value
    raise BadRequest(f"`{field}` must be a string, a list of token ids, or a list of either that is not empty.", field)


class CompletionBody(TextBody):
    prompt: Any
    max_tokens: Count | None = 16
    add_special_tokens: bool = True
    best_of: Samples | None = None
    echo: bool = False
    logprobs: Alternatives | None = None

    def request(self, default_seed: int) -> Request:
        if self.best_of and self.best_of < self.n:
            raise BadRequest("`best_of` must not be below `n`.", "best_of")
        echoed = self.logprobs if self.echo else None
        if None not in (echoed, self.prompt_logprobs) and echoed != self.prompt_logprobs:
            raise BadRequest("With `echo`, `prompt_logprobs` must equal `logprobs`.", "prompt_logprobs")
        reporting = self._part(Reporting)
        return self._request(_as_prompts(self.prompt), default_seed, self._part(Stopping), reporting, self.best_of)


class EmbeddingBody(Body):
    input: Any
    dimensions: Annotated[Count, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = None
    prompt_prefix: str | None = None
    add_special_tokens: bool = True
    truncation_side: Literal["left", "right"] = "right"

    def request(self, default_seed: int) -> Request:
        prompts = _as_prompts(self.input, "input")
        if "" in prompts or len(prompts) > MAX_SAMPLES:
            raise BadRequest(f"`input` may hold up to {MAX_SAMPLES:,} texts, and no empty one.", "input")
        if None not in (self.prompt_name, self.prompt_prefix):
            raise BadRequest("`prompt_name` and `prompt_prefix` cannot be combined; leave one out.", "prompt_name")
        wishes = Embedding(self.dimensions, self.encoding_format == "base64", self.prompt_name, self.prompt_prefix)
        return Request(prompts, seed=0, encoding=self._encoding(), embedding=wishes)
