"""How a model is told of tools and how it calls them, read off its chat template."""

import json
from typing import Any

from msgspec.structs import replace

from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Chat, Tools
from warmbatch_worker.result import ToolCall
from warmbatch_worker.text.grammars import CallStyle

_TAGGED = CallStyle("<tool_call>", "</tool_call>")  # Hermes, Qwen, SmolLM3.
_LISTED = CallStyle("[TOOL_CALLS]", "", is_listed=True)  # Mistral.
_BARE = CallStyle("", "", "parameters", is_single=True)  # Llama 3.
_INSTRUCTION = (
    "You can use these tools:\n{tools}\n\nTo use one, answer with\n"
    '<tool_call>\n{{"name": NAME, "arguments": ARGUMENTS}}\n</tool_call>'
)


def knows_tools(template: Any) -> bool:
    return "tools" in str(template)


def call_style(template: Any, tools: Tools) -> CallStyle:
    text = str(template)
    if not knows_tools(text) or ("<tool_call>" in text and "<function=" not in text and "<arg_key>" not in text):
        return _TAGGED
    if "[TOOL_CALLS]" in text and "[ARGS]" not in text:
        return _LISTED
    if '"parameters"' in text and "ipython" in text:
        return _BARE
    if tools.choice == "required":  # Any model can be held to plain JSON.
        return _LISTED._replace(opener="")
    message = 'This model writes tool calls in a form that is not supported; set `tool_choice` to "required" or a tool.'
    raise BadRequest(message, "tool_choice", "unsupported_value")


def in_plain_words(chat: Chat, tools: Tools) -> Chat:
    """For a template that has no place for tools, their calls or their results."""
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in tools.functions)
    messages, instruction = [_plain(message) for message in chat.messages], _INSTRUCTION.format(tools=listed)
    # Not every template takes a system message, so the first one that there is carries it.
    first = messages[0] | {"content": f"{instruction}\n\n{messages[0]['content']}"}
    return replace(chat, messages=[first, *messages[1:]])


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    calls = (json.dumps(call.get("function"), ensure_ascii=False) for call in message.get("tool_calls", ()))
    parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}


def read_calls(text: str, style: CallStyle, tools: Tools) -> tuple[str, list[ToolCall]]:
    """The words before the calls, and those. Their arguments stay exactly as the model wrote them."""
    words, opener, rest = text.partition(style.opener) if style.opener else ("", "", text)
    calls: list[ToolCall] = []
    heads = {f'{{"name": {json.dumps(each["name"])}, "{style.arguments}": ': each["name"] for each in tools.functions}
    at = 0 if not style.opener and not style.is_listed else rest.find("{")
    while at >= 0 and (head := next((head for head in heads if rest.startswith(head, at)), None)):
        try:
            _, end = json.JSONDecoder(parse_int=str).raw_decode(rest, at + len(head))
        except (ValueError, RecursionError):  # A JSON answer that only looks like a call.
            return text, []
        calls.append(ToolCall(heads[head], rest[at + len(head) : end]))
        at = rest.find("{", end)
    return (words.strip(), calls) if calls and opener == style.opener else (text, [])
