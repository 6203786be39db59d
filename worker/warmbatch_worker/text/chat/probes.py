"""Finds out which parts of a conversation a chat template prints, by giving it a numbered mark for each."""

import re
from typing import Any, NamedTuple

from warmbatch_worker.text.chat.conversations import IMAGE, Conversation, Message

_MARK = re.compile(r"probe\d+x")
# A template that wants a call's arguments as text prints an object as Python writes it, which is not JSON.
_PYTHON_ARGUMENTS = re.compile(r"\{'value': '(probe\d+x)'\}")
_PYTHON_PARTS = re.compile(r"\{'type': 'text', 'text': 'probe\d+x'\}")


class Probe(NamedTuple):
    conversation: Conversation
    places: dict[str, str]  # For each mark, the place in the request that it stands for.

    def first_dropped(self, printed: str) -> str | None:
        """Return the place of the first part that is not in what the template printed."""
        found = set(_MARK.findall(printed)) - set(_PYTHON_ARGUMENTS.findall(printed))
        return next((place for mark, place in self.places.items() if mark not in found), None)


def prints_parts_as_python(printed: str) -> bool:
    """Return whether a template that wants text was given a list of parts, and printed the list itself."""
    return bool(_PYTHON_PARTS.search(printed))


def probe_of(conversation: Conversation) -> Probe:
    """Replace the texts with marks. Rows that differ only in their texts get the same probe."""
    marker = _Marker()
    messages = [marker.message(message, f"messages[{at}]") for at, message in enumerate(conversation.messages)]
    functions = [marker.function(function, f"tools[{at}]") for at, function in enumerate(conversation.functions)]
    variables = conversation.variables
    if isinstance(documents := variables.get("documents"), list):
        marked = [marker.document(document, f"documents[{at}]") for at, document in enumerate(documents)]
        variables = variables | {"documents": marked}
    return Probe(conversation._replace(messages=messages, functions=functions, variables=variables), marker.places)


class _Marker:
    def __init__(self) -> None:
        self.places: dict[str, str] = {}
        self._ids: dict[str, str] = {}

    def message(self, message: Message, place: str) -> Message:
        texts = message["content"].split(IMAGE)
        marked = message | {"content": IMAGE.join(text and self._mark(place) for text in texts)}
        if message.get("function_call"):
            marked["function_call"] = self._call(message["function_call"], f"{place}.function_call")
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._call(call, f"{place}.tool_calls[{at}]") for at, call in enumerate(calls)]
        return self._with_plain_id(marked, "tool_call_id")

    def function(self, function: dict[str, Any], place: str) -> dict[str, Any]:
        marked = function | {"name": self._mark(place)}
        if function.get("description"):
            marked["description"] = self._mark(f"{place}.description")
        properties = (function.get("parameters") or {}).get("properties")
        if properties and isinstance(properties, dict):
            more = {self._mark(f"{place}.parameters"): {"type": "string", "description": "A text."}}
            marked["parameters"] = function["parameters"] | {"properties": properties | more}
        return marked

    def document(self, document: Any, place: str) -> Any:
        if not isinstance(document, dict):
            return self._mark(place)
        return {key: value and self._mark(f"{place}.{key}") for key, value in document.items()}

    def _call(self, call: dict[str, Any], place: str) -> dict[str, Any]:
        if isinstance(call.get("function"), dict):
            return self._with_plain_id(call, "id") | {"function": self._call(call["function"], place)}
        marked = call | {"name": self._mark(place)}
        if arguments := call.get("arguments"):
            mark = self._mark(place)
            marked["arguments"] = {"value": mark} if isinstance(arguments, dict) else mark
        return marked

    def _with_plain_id(self, owner: dict[str, Any], key: str) -> dict[str, Any]:
        """Number an id, and keep its length, which some templates check."""
        if not isinstance(given := owner.get(key), str):
            return owner
        return owner | {key: self._ids.setdefault(given, str(len(self._ids)).rjust(len(given), "c"))}

    def _mark(self, place: str) -> str:
        mark = f"probe{len(self.places)}x"
        self.places[mark] = place
        return mark
