"""The body of a request to `/v1/chat/completions`."""

from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import ConfigDict, Field

from warmbatch.formats.bodies.base import TextBody
from warmbatch.formats.bodies.constraints import ToolFields
from warmbatch.formats.bodies.fields import (
    Alternatives,
    Count,
    Strict,
    Verbosity,
)
from warmbatch.formats.images.parts import Content, read_content
from warmbatch.validation.json_text import parse_json
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Chat, Image, Reporting, Request, Stopping


class Message(Strict):
    # Templates read further keys, such as `name` and `tool_call_id`.
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None
    tool_calls: list[dict[str, Any]] | None = None

    def read(self, path: str) -> tuple[dict[str, Any], Content]:
        """Return the message as a chat template takes it, with only its text, and its whole content."""
        extra = {key: value for key, value in (self.model_extra or {}).items() if value is not None}
        if "audio" in extra:
            raise BadRequest(
                f"`{path}.audio` is not supported; only text and images are.", f"{path}.audio", "unsupported_value"
            )
        if self.tool_calls:
            extra["tool_calls"] = [_with_parsed_arguments(call) for call in self.tool_calls]
        may_lack_content = self.role == "assistant" and extra.keys() & {"tool_calls", "function_call", "refusal"}
        given = extra.get("refusal", "") if not self.content and may_lack_content else self.content
        content = read_content(given, f"{path}.content")
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content.text, **extra}, content


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Parse a call's arguments. OpenAI has them as a JSON string, and chat templates expect the object."""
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

    @cached_property
    def _read_messages(self) -> list[tuple[dict[str, Any], Content]]:
        return [message.read(f"messages[{index}]") for index, message in enumerate(self.messages)]

    def conversation(self) -> Chat:
        """Return the messages and their images, without the body's other fields."""
        images = [
            Image(message=index, offset=offset, address=address)
            for index, (_, content) in enumerate(self._read_messages)
            for offset, address in content.images
        ]
        return Chat([message for message, _ in self._read_messages], images=images)

    def has_hints(self) -> bool:
        if any(content.has_hints for _, content in self._read_messages):
            return True
        has_names = any(
            (message.model_extra or {}).get("name")
            for message in self.messages
            if message.role not in ("tool", "function")
        )
        return has_names or self.verbosity is not None or self.reasoning_effort not in (None, "none")

    def request(self, default_seed: int) -> Request:
        limit_field = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        if getattr(self, limit_field) == 0:
            raise BadRequest(f"`{limit_field}` must be at least 1.", limit_field)
        if self.top_logprobs and not self.logprobs:
            raise BadRequest("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            message = "`continue_final_message` and `add_generation_prompt` cannot both be true."
            raise BadRequest(message, "continue_final_message")
        variables = (self.chat_template_kwargs or {}) | ({"documents": self.documents} if self.documents else {})
        if self.reasoning_effort == "none":
            variables["enable_thinking"] = False
        chat = replace(
            self.conversation(),
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            template_variables=variables,
            reasoning_effort=None if self.reasoning_effort == "none" else self.reasoning_effort,
        )
        stopping = self._part(Stopping, max_tokens=getattr(self, limit_field))
        reporting = self._part(Reporting, logprobs=self.top_logprobs if self.logprobs else None)
        request = self._request([chat], default_seed, stopping, reporting)
        if tools := self.callable_tools(request.constraint):
            self._check_ends_by_grammar()
        # Not every template heeds the switch, so the thinking is also closed as soon as it opens.
        budget = 0 if variables.get("enable_thinking") is False else self.thinking_token_budget
        return replace(request, tools=tools, thinking_budget=budget)
