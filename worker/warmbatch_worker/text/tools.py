"""The styles in which models write calls of tools, and how to read calls back."""

import json
import re
from typing import NamedTuple

from warmbatch_worker.request import Tools
from warmbatch_worker.result import ToolCall


class CallStyle(NamedTuple):
    """How a model writes a call of a tool."""

    opener: str
    closer: str
    arguments: str = "arguments"  # The key under which the arguments stand.
    is_listed: bool = False  # One opener and a JSON list, and not one for each call.
    is_single: bool = False
    is_in_channel: bool = False  # A call is a message of its own, whose header names the function.
    token_ids: tuple[tuple[str, int], ...] = ()  # For the opener and the closer, where they are special tokens.


TAGGED = CallStyle("<tool_call>", "</tool_call>")  # Hermes, Qwen, SmolLM3.
PLAIN_JSON = CallStyle("", "", is_listed=True)
_LISTED = CallStyle("[TOOL_CALLS]", "", is_listed=True)  # Mistral.
_BARE = CallStyle("", "", "parameters", is_single=True)  # Llama 3.
IN_CHANNEL = CallStyle("<|constrain|>", "<|message|>", is_in_channel=True)  # gpt-oss. Those are in its header.

_NAME = r'\{\s*"name":\s*"\w+",\s*'
_VALUE = r':\s*\{\s*"value"'
_PRINTED_CALLS = {
    TAGGED: re.compile(rf'<tool_call>\s*{_NAME}"arguments"{_VALUE}'),
    _LISTED: re.compile(rf'\[TOOL_CALLS\]\s*\[{_NAME}"arguments"{_VALUE}'),
    _BARE: re.compile(rf'{_NAME}"parameters"{_VALUE}'),
    IN_CHANNEL: re.compile(r'to=functions\.\w+.{0,40}<\|message\|>\{\s*"value"'),
}
_TAGGED_INSTRUCTION = re.compile(r'<tool_call>\s*\{\s*"name":[^{}]*"arguments"')


def style_in_call(printed: str) -> CallStyle | None:
    """Return the style in which a template printed a probe's call, if it is one that is known."""
    return next((style for style, pattern in _PRINTED_CALLS.items() if pattern.search(printed)), None)


def style_in_instruction(printed: str) -> CallStyle | None:
    """Return the style that a template asks for, where it prints tools and no calls."""
    return TAGGED if _TAGGED_INSTRUCTION.search(printed) else None


def read_call_of(function: str, text: str) -> tuple[str, list[ToolCall]]:
    """Return the call whose function a header has named. A stop string may have cut it short, and then it is text."""
    try:
        json.JSONDecoder(parse_int=str).decode(text)
    except (ValueError, RecursionError):
        return text, []
    return "", [ToolCall(function, text)]


def read_calls(text: str, style: CallStyle, tools: Tools) -> tuple[str, list[ToolCall]]:
    """Return the words before the calls, and the calls. Their arguments stay exactly as the model wrote them."""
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
