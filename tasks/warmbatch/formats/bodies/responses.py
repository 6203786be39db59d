"""The body of OpenAI's Responses, without stored state. It is a chat under other names."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from warmbatch.formats.bodies.base import Body
from warmbatch.formats.bodies.chat import ChatBody
from warmbatch.formats.bodies.constraints import Function, NamedSchema
from warmbatch.formats.bodies.fields import Nested, Verbosity
from warmbatch.formats.bodies.validation import check_body
from warmbatch.formats.images.parts import read_content
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Request

_NAMES_OF_CHAT_FIELDS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_ECHOED = {"instructions", "max_output_tokens", "temperature", "top_p", "top_logprobs", "truncation"}
_ECHOED |= {"tools", "tool_choice", "parallel_tool_calls", "text", "reasoning", "metadata"}
_LOGPROBS = "message.output_text.logprobs"

_Summary = Literal["auto", "concise", "detailed"]
# All but the first add to kinds of output that are never tool_call here.
_Included = Literal[
    "message.output_text.logprobs",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "reasoning.encrypted_content",
    "web_search_call.action.sources",
    "web_search_call.results",
]


class _Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]

    def for_chat(self) -> dict[str, Any]:
        if (self.type == "json_schema") != (self.content is not None):
            raise BadRequest('`text.format` takes `schema` if its type is "json_schema".', "text.format")
        return {"type": self.type} | ({} if self.content is None else {"json_schema": {"schema": self.content}})


class _Text(Nested):
    format: _Format | None = None
    verbosity: Verbosity | None = None


class _Reasoning(Nested):
    effort: str | None = None
    summary: _Summary | None = None
    generate_summary: _Summary | None = None
    context: Literal["auto", "current_turn"] | None = None
    mode: Literal["standard"] | None = None


class _Tool(Function):
    type: Literal["function"]
    defer_loading: bool | None = None  # Every tool is shown from the start.
    allowed_callers: list[Literal["direct"]] | None = None
    is_async: Literal[False] | None = Field(None, alias="async")

    @model_validator(mode="before")
    @classmethod
    def _check_kind(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type", "function") != "function":
            message = "`tools` can only be functions, since none is run here; remove the others."
            raise BadRequest(message, "tools", "unsupported_value")
        return given


class ResponsesBody(Body):
    """It is turned into a chat's body, whose rules check the values that the two share."""

    own_names: ClassVar[dict[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "max_completion_tokens": "max_output_tokens",
    }

    input: Any
    instructions: str | None = None
    metadata: Any = None
    max_output_tokens: Any = None
    temperature: Any = 1.0
    top_p: Any = 1.0
    top_logprobs: Any = 0
    seed: Any = None
    include: list[_Included] = Field(default_factory=list)
    text: _Text | None = None
    tools: Annotated[list[_Tool], Field(default_factory=list)]
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning | None = None
    truncation: Literal["auto", "disabled"] = "disabled"

    def request(self, default_seed: int) -> Request:
        chat = self._as_chat()
        try:
            return check_body(ChatBody, chat).request(default_seed)
        except BadRequest as error:
            message = re.sub(r"(?<=`)\w+", lambda name: _NAMES_OF_CHAT_FIELDS.get(name[0], name[0]), str(error))
            param = error.param and _NAMES_OF_CHAT_FIELDS.get(re.split(r"\W", error.param)[0], error.param)
            raise BadRequest(message, param, error.code) from None

    def has_hints(self) -> bool:
        if any(read_content(each.get("content", ""), "input").has_hints for each in self._messages()):
            return True
        if self.text and self.text.verbosity:
            return True
        if not (reasoning := self.reasoning):
            return False
        return bool(reasoning.summary or reasoning.generate_summary or reasoning.effort not in (None, "none"))

    def echoed_fields(self) -> dict[str, Any]:
        fields = self.model_dump(include=_ECHOED, by_alias=True, exclude_none=True)
        if "schema" in (form := fields.get("text", {}).get("format", {})):
            form.setdefault("name", "answer")  # OpenAI's types require one.
        return fields

    def _as_chat(self) -> dict[str, Any]:
        choice = self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            choice = {"type": "allowed_tools", "allowed_tools": choice}
        elif isinstance(choice, dict):
            choice = {"type": choice.get("type"), "function": {"name": choice.get("name")}}
        messages = self._messages()
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        shared = {"temperature", "top_p", "top_logprobs", "seed", "parallel_tool_calls", *Body.model_fields}
        chat = self.model_dump(include=shared) | {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "logprobs": _LOGPROBS in self.include or bool(self.top_logprobs),
            "response_format": self.text and self.text.format and self.text.format.for_chat(),
            "tools": [{"function": tool.model_dump(include=set(Function.model_fields))} for tool in self.tools],
            "tool_choice": choice,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
        }
        if self.truncation == "auto":
            chat["truncate_prompt_tokens"] = self.truncate_prompt_tokens or -1
        return chat

    def _messages(self) -> list[dict[str, Any]]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        if not isinstance(self.input, list) or not self.input:
            raise BadRequest("`input` must be a string, or a list of items that is not empty.", "input")
        messages: list[dict[str, Any]] = []
        thinking: list[str] = []  # It goes into the assistant's next message.
        for index, item in enumerate(self.input):
            path = f"input[{index}]"
            match item:
                case {"type": "function_call", "call_id": str(call), "name": str(name), "arguments": str(arguments)}:
                    if not messages or messages[-1]["role"] != "assistant":
                        messages.append({"role": "assistant"})
                    tool_call = {"id": call, "type": "function", "function": {"name": name, "arguments": arguments}}
                    messages[-1].setdefault("tool_calls", []).append(tool_call)
                case {"type": "function_call_output", "call_id": str(call), "output": output}:
                    messages.append({"role": "tool", "tool_call_id": call, "content": _chat_parts(output, path)})
                case {"type": "reasoning"}:
                    thinking += _thinking_of(item)
                    continue
                case {"role": "system" | "developer" | "user" | "assistant" as role, "content": content}:
                    messages.append({"role": role, "content": _chat_parts(content, path)})
                case _:
                    message = f"`{path}` must be a message with a role and content, a function call or its output."
                    raise BadRequest(message, path, "unsupported_value")
            if thinking and messages[-1]["role"] == "assistant":
                messages[-1]["reasoning_content"] = "\n".join(thinking)
            thinking = []
        return messages


def _thinking_of(item: dict[str, Any]) -> list[str]:
    """Return the text of a reasoning item. A summary, or thinking that another service encrypted, is not that."""
    parts = item["content"] if isinstance(item.get("content"), list) else []
    return [part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]


def _chat_parts(content: Any, path: str) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for part in content if isinstance(content, list) else [{"type": "input_text", "text": content}]:
        match part:
            case {"type": "input_text" | "output_text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "input_image", "image_url": str(address)}:
                parts.append({"type": "image_url", "image_url": {"url": address, "detail": part.get("detail")}})
            case _:
                message = (
                    f'`{path}` takes a string, or parts like {{"type": "input_text", "text": "..."}} and '
                    '{"type": "input_image", "image_url": "..."}.'
                )
                raise BadRequest(message, path, "unsupported_value")
    return parts
