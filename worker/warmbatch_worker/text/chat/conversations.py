"""The forms that one conversation can take, for chat templates that would drop or refuse a part of it."""

import json
import secrets
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

Message = dict[str, Any]

# It stands for an image in a message's text. Like the separator of control tokens, no text holds it by chance.
IMAGE = f"\0{secrets.token_hex(8)}\0"

_RESULT_ROLES = ("tool", "function")
_INSTRUCTION = (
    "You can use these tools:\n{tools}\n\nTo use one, answer with\n"
    '<tool_call>\n{{"name": NAME, "arguments": ARGUMENTS}}\n</tool_call>'
)


class Conversation(NamedTuple):
    """All that a chat template is given of a row."""

    messages: list[Message]
    functions: list[dict[str, Any]]
    variables: dict[str, Any]
    add_generation_prompt: bool = True
    continue_final_message: bool = False


Rewrite = Callable[[list[Message]], list[Message]]
Form = tuple[Rewrite, ...]


def in_form(conversation: Conversation, form: Form) -> Conversation:
    messages = conversation.messages
    for rewrite in form:
        messages = rewrite(messages)
    return conversation._replace(messages=messages)


def with_images_as_parts(message: Message) -> Message:
    """Return the message as a template takes it: if it has images, with a part for each and for the texts between."""
    content = message["content"]
    text = content if isinstance(content, str) else content[0]["text"]
    if IMAGE not in text:
        return message
    parts = []
    for piece in text.split(IMAGE):
        if piece:
            parts.append({"type": "text", "text": piece})
        parts.append({"type": "image"})
    return message | {"content": parts[:-1]}


def calls_of(message: Message) -> list[dict[str, Any]]:
    """Return a message's calls, each with a `function`. OpenAI's older `function_call` is one of them."""
    calls = [call if "function" in call else {"function": call} for call in message.get("tool_calls") or []]
    if message.get("function_call"):
        calls.append({"function": message["function_call"]})
    return calls


def with_tools_in_words(conversation: Conversation) -> Conversation:
    """Describe the tools in the first message, since not every template takes a system message."""
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in conversation.functions)
    first, *others = _calls_in_words(conversation.messages)
    first = first | {"content": f"{_INSTRUCTION.format(tools=listed)}\n\n{first['content']}"}
    return conversation._replace(messages=[first, *others], functions=[])


def with_complete_tools(conversation: Conversation) -> Conversation:
    """Fill in the parts of a tool that OpenAI lets one leave out, and that some templates need."""
    functions = []
    for function in conversation.functions:
        parameters = {"type": "object", "properties": {}} | (function.get("parameters") or {})
        functions.append(function | {"description": function.get("description", ""), "parameters": parameters})
    return conversation._replace(functions=functions)


def _renumbered_calls(messages: list[Message]) -> list[Message]:
    """Give each call an id of nine letters and digits, as Mistral wants, and each result its call's id and name."""
    renumbered: list[Message] = []
    unanswered: list[tuple[Any, dict[str, Any]]] = []  # The id that a call had, and the call.
    count = 0
    for message in messages:
        if calls := calls_of(message):
            new = [call | {"id": f"call{count + at:05}", "type": "function"} for at, call in enumerate(calls)]
            unanswered = [(old.get("id"), call) for old, call in zip(calls, new, strict=True)]
            count += len(calls)
            message = _without(message, "function_call") | {"tool_calls": new}
        elif message["role"] in _RESULT_ROLES:
            ids = [old for old, _ in unanswered]
            if message.get("tool_call_id") in ids:
                _, call = unanswered.pop(ids.index(message.get("tool_call_id")))
                message = message | {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"]}
        renumbered.append(message)
    return renumbered


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"].get("arguments", {})
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    return [
        message | {"tool_calls": [as_text(call) for call in calls_of(message)]} if "tool_calls" in message else message
        for message in messages
    ]


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Give each call a message of its own, followed by its result. The words beside the calls come before them."""
    split: list[Message] = []
    later: dict[str, Message] = {}  # Messages with one call each that wait for its result, by the call's id.
    for message in messages:
        if message["role"] != "tool":
            split += later.values()
            later = {}
        elif waiting := later.pop(str(message.get("tool_call_id")), None):
            split.append(waiting)
        if calls := calls_of(message):
            if message["content"]:
                split.append(_without(message, "tool_calls"))
            later = {call["id"]: {"role": message["role"], "content": "", "tool_calls": [call]} for call in calls}
        else:
            split.append(message)
    return [*split, *later.values()]


def _calls_in_words(messages: list[Message]) -> list[Message]:
    worded = []
    for message in messages:
        if message["role"] in _RESULT_ROLES:
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        elif calls := calls_of(message):
            texts = [f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>" for call in calls]
            content = "\n".join(filter(None, [message["content"], *texts]))
            message = _without(message, "tool_calls", "function_call") | {"content": content}
        worded.append(message)
    return worded


def _one_system_message(messages: list[Message]) -> list[Message]:
    """Join the system messages at the start. A later one keeps its place, as a user's message."""
    count = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    return _joined_neighbours(messages[:count]) + _system_as_user(messages[count:])


def _system_as_user(messages: list[Message]) -> list[Message]:
    return [message | {"role": "user"} if message["role"] == "system" else message for message in messages]


def _joined_neighbours(messages: list[Message]) -> list[Message]:
    """Join messages that follow one of the same role, for templates whose roles must alternate."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else None
        if last and last["role"] == message["role"] and last["role"] not in _RESULT_ROLES and not calls_of(last):
            joined[-1] = message | {"content": "\n\n".join(filter(None, [last["content"], message["content"]]))}
        else:
            joined.append(message)
    return joined


def _user_first(messages: list[Message]) -> list[Message]:
    return messages if messages[0]["role"] == "user" else [{"role": "user", "content": ""}, *messages]


def _content_in_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


NATIVE_CALL_FORMS: list[Form] = [
    (),
    (_renumbered_calls,),
    (_renumbered_calls, _arguments_as_text),
    (_renumbered_calls, _one_call_each),
    (_renumbered_calls, _one_call_each, _arguments_as_text),
]
_ROLE_FORMS: list[Form] = [
    (),
    (_one_system_message,),
    (_one_system_message, _joined_neighbours),
    (_system_as_user, _joined_neighbours),
    (_system_as_user, _joined_neighbours, _user_first),
]
_CONTENT_FORMS: list[Form] = [(), (_content_in_parts,)]

# From the conversation as it was written to the form that is furthest from it.
FORMS: list[Form] = [
    (*calls, *roles, *content)
    for call_forms in (NATIVE_CALL_FORMS, [(_calls_in_words,)])
    for roles, content, calls in product(_ROLE_FORMS, _CONTENT_FORMS, call_forms)
]
