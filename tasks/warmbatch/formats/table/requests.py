"""Builds a row's request from the job's prompt spec and the row's cells."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from warmbatch.formats.bodies.chat import ChatBody
from warmbatch.formats.bodies.validation import check_body
from warmbatch.formats.images.cells import addresses_in
from warmbatch.formats.table.columns import find_column
from warmbatch.formats.table.encoder_requests import EncoderRequests, text_in
from warmbatch.formats.table.prompt_spec import MODEL_COLUMN, PromptSpec
from warmbatch.formats.table.templates import Template
from warmbatch.formats.table.values.python_values import from_stored, json_value
from warmbatch.notes import note
from warmbatch.validation.json_text import parse_json
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.options import BadOption, option_name
from warmbatch_worker.request import Chat, Image, Prompt, Request, Stopping

Cells = Mapping[str, Any]  # The keys are the names that the prompt spec uses, which may differ from the header's.

_TEMPLATE_OPTIONS = ("prompt", "system")


class RequestBuilder:
    def __init__(self, spec: PromptSpec) -> None:
        self._spec = spec
        self._system_option = option_name("system")
        self._prompt = None if spec.prompt is None else Template(spec.prompt, option_name("prompt"))
        self._system = None if spec.system is None else Template(spec.system, self._system_option)
        self._encoder = EncoderRequests(spec) if spec.encoder_texts else None
        self.truncates_cell = spec.truncate is not None and not (self._encoder and self._encoder.truncates_by_tokens)
        # These map each name to the option that uses it.
        self._in_prompt = self._names_in_prompt()
        self.wanted = dict(self._in_prompt)
        self.wanted |= dict.fromkeys(spec.images, "image")
        if spec.id_column:
            self.wanted[spec.id_column] = "id_column"
        if spec.adapters:
            self.wanted[MODEL_COLUMN] = "adapters"
        self.names_in_prompt = list(self._in_prompt)
        try:
            self._base_request = self._encoder.base_request if self._encoder else self._request_without_prompt()
        except BadRequest as error:
            raise BadOption(f"An option is not valid: {error}", error.param or "") from None

    def match(self, columns: Sequence[str]) -> dict[str, str]:
        """Return the table's column for each name, or refuse a name that has none."""
        templates = (self._spec.task,) if self._encoder and self._encoder.has_template else _TEMPLATE_OPTIONS
        found = {
            name: find_column(name, columns, option_name(option), in_template=option in templates)
            for name, option in self.wanted.items()
        }
        self._check_prompt_reads_a_column(columns)
        # The column to truncate may be spelt in another way than in the templates.
        if (name := self._spec.truncate) is not None:
            option = option_name("truncate")
            found[name] = find_column(name, columns, option)
            if found[name] not in [found[each] for each in self._in_prompt if each != self._spec.messages]:
                raise Refused(f"{option} names {name!r}, which the model does not read; name the column that is long.")
        return found

    def request(self, cells: Cells, seed: int) -> Request:
        request = self._request_without_image_columns(cells, seed)
        addresses = [address for name in self._spec.images for address in addresses_in(name, cells[name])]
        message = 1 if self._system else 0
        return request.with_images([Image(message, 0, address) for address in addresses]) if addresses else request

    def _request_without_image_columns(self, cells: Cells, seed: int) -> Request:
        if self._encoder:
            return self._encoder.request(cells, seed)
        spec = self._spec
        continuation = spec.score and text_in(spec.score, cells, "score")
        request = self._base_request
        prompt: Prompt
        if spec.raw and self._prompt:
            # Only the template's own text may make control tokens, and no cell may.
            prompt, own_spans = self._prompt.render_with_own_spans(cells)
            request = replace(request, encoding=replace(request.encoding, control_spans=own_spans))
        elif self._prompt or spec.messages:
            prompt = self._chat(cells)
        else:
            prompt = ""  # A text is scored from its start.
        return replace(request, prompts=[prompt], seed=seed, continuation=continuation)

    def truncated_request(
        self, cells: Cells, names: list[str], whole: Request, fits: Callable[[Request], bool]
    ) -> Request | None:
        """Return the whole request with as much of that cell's start as fits, or None if an empty cell does not."""
        cells = from_stored(cells)
        text = cells[names[0]]
        if not isinstance(text, str):
            return None
        best: Request | None = None
        low, high = 0, len(text) - 1
        while low <= high:
            length = min((low + high) // 2, 2 * low + 4096)  # It grows from below, since a huge cell tokenizes slowly.
            trial = None
            with suppress(BadRequest):  # The template may need more of the cell.
                shorter = {**cells, **dict.fromkeys(names, text[:length])}
                trial = self._request_without_image_columns(shorter, whole.seed).with_images(whole.images)
            if trial is None or fits(trial):
                best = trial or best
                low = length + 1
            else:
                high = length - 1
        return best

    def _names_in_prompt(self) -> dict[str, str]:
        """Return each name whose cell goes into a prompt, with the option that uses it."""
        spec = self._spec
        names: dict[str, str] = {}
        for option, template in (("system", self._system), ("prompt", self._prompt)):
            if template:
                names |= dict.fromkeys(template.names, option)
        for option, column in (("messages", spec.messages), ("score", spec.score)):
            if column:
                names[column] = option
        if self._encoder:
            names |= dict.fromkeys(self._encoder.names, spec.task)
        return names

    def _request_without_prompt(self) -> Request:
        """Check the spec's body as a Batch row's would be checked, and return what all rows' requests share."""
        spec = self._spec
        request = check_body(ChatBody, spec.body | {"messages": [{"role": "user", "content": ""}]}).request(0)
        return replace(
            request,
            stopping=Stopping(max_tokens=0) if spec.score else replace(request.stopping, shrink_to_fit=True),
            encoding=replace(request.encoding, add_special_tokens=spec.raw),
            reports_probabilities=spec.probabilities,
        )

    def _chat(self, cells: Cells) -> Chat:
        if self._prompt:
            given = Chat([{"role": "user", "content": self._prompt.render(cells)}])
        else:
            assert self._spec.messages
            given = conversation_in(self._spec.messages, cells[self._spec.messages])
        messages = given.messages
        images = given.images
        if self._system:
            if messages[0]["role"] == "system":
                message = f"It has a system message already; remove that, or leave out {self._system_option}."
                raise BadRequest(message, "messages")
            messages.insert(0, {"role": "system", "content": self._system.render(cells)})
            images = [replace(image, message=image.message + 1) for image in images]
        chat = self._base_request.prompts[0]
        assert isinstance(chat, Chat)
        return replace(chat, messages=messages, images=images, may_be_plain=self._prompt is not None)

    def _check_prompt_reads_a_column(self, columns: Sequence[str]) -> None:
        """Warn of a prompt that reads no column, or that writes one in single braces as Python's `format` does."""
        text = self._spec.prompt
        if text is None:
            return
        option = option_name("prompt")
        if single := next((name for name in re.findall(r"(?<!\{)\{(\w+)\}(?!\})", text) if name in columns), None):
            hint = f"{option} is Jinja, where {{{single}}} is plain text; for the column, write {{{{ {single} }}}}."
            if not self._in_prompt:
                raise BadOption(hint, "prompt")
            note(hint)
        if not self._in_prompt and not self._spec.images:
            note(f"{option} names no column, so every row gets the same prompt.")


def conversation_in(column: str, cell: Any) -> Chat:
    try:
        messages = parse_json(cell, subject="It") if isinstance(cell, str) else json_value(cell)
        return check_body(ChatBody, {"messages": messages}).conversation()
    except BadRequest as error:
        raise BadRequest(f"`{column}` must be a list of chat messages: {error}", column) from None
