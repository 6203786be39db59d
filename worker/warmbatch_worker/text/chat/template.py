"""Puts all of a chat through a model's chat template, as text. What the template can do is learnt from its output."""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import xxhash

from warmbatch_worker.errors import BadRequest, first_line
from warmbatch_worker.request import Chat, Tools
from warmbatch_worker.text.chat.conversations import (
    FORMS,
    IMAGE,
    NATIVE_CALL_FORMS,
    Conversation,
    Form,
    Message,
    in_form,
    with_complete_tools,
    with_images_as_parts,
    with_tools_in_words,
)
from warmbatch_worker.text.chat.probes import Probe, prints_parts_as_python, probe_of
from warmbatch_worker.text.control_tokens import SEPARATOR, ControlTokens, unescape
from warmbatch_worker.text.reasoning import marker_spellings
from warmbatch_worker.text.tools import PLAIN_JSON, TAGGED, CallStyle, style_in_call, style_in_instruction

_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FORMS_KEPT = 4096
_QUESTION = {"role": "user", "content": "Hello"}
_CALL = {"id": "call00000", "type": "function", "function": {"name": "name", "arguments": {"value": "text"}}}
_CALL_AND_RESULT: list[Message] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "", "tool_call_id": "call00000"},
]

Escape = Callable[[str], str]


class _ToolUse(NamedTuple):
    describe: Callable[[Conversation], Conversation]  # Puts the tools where the template prints them.
    style: CallStyle


class ChatTemplate:
    def __init__(self, tokenizer: Any, controls: ControlTokens) -> None:
        self._tokenizer = tokenizer
        self._controls = controls
        self._markers = marker_spellings(tokenizer)
        # A row's template variables share a call with these arguments, and must not be able to set them.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "conversations", "messages", "strftime_now"} - {"documents"}
        self._forms: dict[bytes, Form] = {}  # By the digest of a probe.
        self._tool_use = lru_cache(128)(self._find_tool_use)

    @property
    def exists(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def call_style(self, tools: Tools) -> CallStyle:
        return self._tool_use(json.dumps(tools.functions), tools.choice).style

    def render(self, chat: Chat, tools: Tools | None, today: float) -> str:
        """Return the prompt's text, in which all that came from the row is escaped."""
        given = self._conversation(chat, tools)
        describe = self._tool_use(json.dumps(tools.functions), tools.choice).describe if tools else _unchanged
        form = self._form_for(probe_of(given), describe)
        escaped = self._escaped(given, self._controls.escape)
        text = self._print(in_form(describe(escaped), form), today)
        # Escaping fragments too could change what a template does, so that text is taken only where it does not.
        guarded = self._escaped(given, self._controls.escape_fragments)
        if guarded != escaped:
            with suppress(BadRequest):
                other = self._print(in_form(describe(guarded), form), today)
                if self._controls.count(other) < self._controls.count(text) and unescape(other) == unescape(text):
                    return other
        return text

    def _conversation(self, chat: Chat, tools: Tools | None) -> Conversation:
        if not self.exists:
            message = "The model has no chat template; use /v1/completions, or an instruction-tuned model."
            raise BadRequest(message, "messages", "unsupported_value")
        variables = chat.template_variables
        if reserved := sorted(self._reserved & variables.keys()):
            message = f"`chat_template_kwargs` takes template variables, and `{reserved[0]}` is not one; remove it."
            raise BadRequest(message, "chat_template_kwargs")
        if chat.reasoning_effort:  # A hint, which most templates have no use for.
            variables = variables | {"reasoning_effort": chat.reasoning_effort}
        for at, chat_message in enumerate(chat.messages):
            _check_calls(chat_message, f"messages[{at}]")
        return Conversation(
            messages=_with_image_marks(chat),
            functions=tools.functions if tools else [],
            variables=variables,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
        )

    def _form_for(self, probe: Probe, describe: Callable[[Conversation], Conversation]) -> Form:
        """Return the first form in which the template prints every part, or fail the row."""
        probe = probe._replace(conversation=describe(probe.conversation))
        key = xxhash.xxh3_128_digest(repr(probe.conversation).encode())
        if (form := self._forms.get(key)) is not None:
            return form
        faults = []
        for form, outcome in self._trials(probe, FORMS):
            if isinstance(outcome, str):
                if len(self._forms) >= _FORMS_KEPT:
                    self._forms.clear()
                self._forms[key] = form
                return form
            faults.append(outcome)
        # What no form gets printed is the real cause, and a refusal is best explained for the messages as written.
        raise next((fault for fault in reversed(faults) if fault.code == "unsupported_parameter"), faults[0])

    def _trials(self, probe: Probe, forms: list[Form]) -> Iterator[tuple[Form, str | BadRequest]]:
        """Yield each form that changes something, with what the template prints for it or why that will not do."""
        tried = []
        for form in forms:
            if (conversation := in_form(probe.conversation, form)) in tried:
                continue
            tried.append(conversation)
            try:
                printed = self._print(conversation, today=0.0)
            except BadRequest as error:
                yield form, error
            else:
                if not prints_parts_as_python(printed):
                    place = probe.first_dropped(printed)
                    yield form, printed if place is None else _dropped(place)

    def _first_printed(self, conversation: Conversation, forms: list[Form]) -> str | None:
        outcomes = (outcome for _, outcome in self._trials(probe_of(conversation), forms))
        return next((outcome for outcome in outcomes if isinstance(outcome, str)), None)

    def _find_tool_use(self, functions: str, choice: str) -> _ToolUse:
        """Choose how to describe the tools, and in which style the model is to call them.

        A template's own way is used if it prints the tools, and calls in a style that a grammar can hold.
        """
        question = Conversation([_QUESTION], json.loads(functions), {})
        for describe in (_unchanged, with_complete_tools):
            if instruction := self._first_printed(describe(question), [()]):
                call = self._first_printed(describe(question._replace(messages=_CALL_AND_RESULT)), NATIVE_CALL_FORMS)
                if style := style_in_call(call) if call else style_in_instruction(instruction):
                    return _ToolUse(describe, style)
                if choice == "required":  # Any model can be held to plain JSON.
                    return _ToolUse(describe, PLAIN_JSON)
        return _ToolUse(with_tools_in_words, TAGGED)

    def _escaped(self, conversation: Conversation, escape: Escape) -> Conversation:
        return conversation._replace(
            messages=[self._escaped_message(message, escape) for message in conversation.messages],
            functions=[_escaped_values(function, escape) for function in conversation.functions],
            variables=_escaped_values(conversation.variables, escape),
        )

    def _escaped_message(self, message: Message, escape: Escape) -> Message:
        escaped = {}
        for key, value in message.items():
            if key == "role":
                escaped[key] = value  # It is one of a few words, of which some templates build a control token.
            elif key == "content":
                of_text = partial(self._escaped_answer, escape=escape) if message["role"] == "assistant" else escape
                escaped[key] = IMAGE.join(map(of_text, value.split(IMAGE)))
            else:
                escaped[self._controls.escape(key)] = _escaped_data(value, escape)
        return escaped

    def _escaped_answer(self, text: str, escape: Escape) -> str:
        """Escape an assistant's message. The markers around its thinking are the model's own, so they stay whole."""
        if not self._markers:
            return escape(text)
        opener, closer = self._markers
        if text.lstrip().startswith(opener):
            space, _, text = text.partition(opener)
            start = space + opener
        elif self._opens_thinking and opener not in text:
            start = ""
        else:
            return escape(text)
        thinking, end, answer = text.partition(closer)
        return start + escape(thinking) + end + escape(answer)

    @cached_property
    def _opens_thinking(self) -> bool:
        """Whether the template writes the opening marker itself, so that the model's answers lack it."""
        printed = self._first_printed(Conversation([_QUESTION], [], {}), [()]) or ""
        return bool(self._markers and printed.rstrip().endswith(self._markers[0]))

    def _print(self, conversation: Conversation, today: float) -> str:
        tools = [{"type": "function", "function": function} for function in conversation.functions] or None
        try:
            text: str = self._tokenizer.apply_chat_template(
                [with_images_as_parts(message) for message in conversation.messages],
                tools=tools,
                chat_template=_with_fixed_clock(self._tokenizer.get_chat_template(tools=tools), today),
                tokenize=False,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                **conversation.variables,
            )
        except Exception as error:  # A template is a program, and can fail in any way on a row's data.
            cause = first_line(error).replace(SEPARATOR, "")
            raise BadRequest(f"The model's chat template refused the messages: {cause}.", "messages") from error
        return text


def _unchanged(conversation: Conversation) -> Conversation:
    return conversation


def _with_image_marks(chat: Chat) -> list[Message]:
    messages = list(chat.messages)
    for image in reversed(chat.images):
        text = messages[image.message]["content"]
        marked = text[: image.offset] + IMAGE + text[image.offset :]
        messages[image.message] = messages[image.message] | {"content": marked}
    return messages


def _check_calls(message: Message, place: str) -> None:
    functions = [call.get("function", call) for call in message.get("tool_calls") or []]
    if message.get("function_call"):
        functions.append(message["function_call"])
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise BadRequest(f"Each call in `{place}` must have a `function` with a `name`.", place)


def _dropped(place: str) -> BadRequest:
    if place.startswith("documents"):
        message = f"The model's chat template has no place for `{place}`; put its text in a message."
        return BadRequest(message, "documents", "unsupported_parameter")
    message = f"The model's chat template would leave out `{place}`; remove it, or use another model."
    return BadRequest(message, place, "unsupported_parameter")


def _escaped_values(fields: dict[str, Any], escape: Escape) -> dict[str, Any]:
    """Escape the values of fields whose names a template looks up, and does not print."""
    return {name: _escaped_data(value, escape) for name, value in fields.items()}


def _escaped_data(value: Any, escape: Escape) -> Any:
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, dict):
        return {_escaped_data(key, escape): _escaped_data(item, escape) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped_data(item, escape) for item in value]
    return value


@lru_cache(maxsize=64)
def _with_fixed_clock(template: str, today: float) -> str:
    """Return the template with its date filled in, so that the date cannot change in the middle of a job.

    Transformers has no hook for it.
    """
    moment = datetime.fromtimestamp(today, UTC)
    return _CLOCK_CALL.sub(lambda call: json.dumps(moment.strftime(call[2])), template)
