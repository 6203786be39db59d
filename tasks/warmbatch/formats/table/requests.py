"""Makes a request of a question and a row's cells."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from warmbatch.formats.bodies.chat import ChatBody
from warmbatch.formats.bodies.embeddings import EmbeddingBody
from warmbatch.formats.bodies.validation import check_body
from warmbatch.formats.table.columns import find_column
from warmbatch.formats.table.prompt_spec import MODEL_COLUMN, PromptSpec
from warmbatch.formats.table.templates import Template
from warmbatch.formats.table.values.python_values import from_stored, json_value
from warmbatch.notes import note
from warmbatch.validation.json_text import parse_json
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.request import Chat, Prompt, Request, Stopping

Cells = Mapping[str, Any]  # By the names that the question uses.


class RequestBuilder:
    def __init__(self, question: PromptSpec) -> None:
        self._question = question
        self._prompt, self._system = (
            None if text is None else Template(text, flag)
            for text, flag in ((question.prompt, "--prompt"), (question.system, "--system"))
        )
        whole = {"--messages": question.messages, "--embed": question.embed, "--score": question.score}
        self._read = {  # Each name whose cell goes into a prompt, and who uses it.
            **dict.fromkeys(self._system.names if self._system else (), "--system"),
            **dict.fromkeys(self._prompt.names if self._prompt else (), "--prompt"),
            **{name: flag for flag, name in whole.items() if name},
        }
        self.names_in_prompt = list(self._read)
        self.wanted = self._read | ({question.id_column: "--id-column"} if question.id_column else {})
        self.wanted |= {MODEL_COLUMN: "--adapter"} if question.adapters else {}
        try:
            self._model_request = self._request_without_prompt()
        except BadRequest as error:
            raise Refused(f"An option is not valid: {error}") from None

    def match(self, columns: Sequence[str]) -> dict[str, str]:
        """The column for each name. `--truncate` may spell its column in another way than the templates do."""
        found = {name: find_column(name, columns, flag) for name, flag in self.wanted.items()}
        self._check_is_used(columns)
        if (name := self._question.truncate) is not None:
            found[name] = find_column(name, columns, "--truncate")
            if found[name] not in [found[each] for each in self._read if each != self._question.messages]:
                raise Refused(f"--truncate names {name!r}, which no template reads; name the column that is long.")
        return found

    def request(self, cells: Cells, seed: int) -> Request:
        continuation = self._question.score and _text_in(self._question.score, cells, "score")
        prompt = self._prompt_of(cells)
        request = replace(self._model_request, prompts=[prompt], seed=seed, continuation=continuation)
        if self._question.raw and self._prompt and isinstance(prompt, str):  # No cell may make a control token.
            encoding = replace(request.encoding, control_spans=self._prompt.own_spans(cells, prompt))
            return replace(request, encoding=encoding)
        return request

    def shortened(self, cells: Cells, names: list[str], seed: int, fits: Callable[[Request], bool]) -> Request | None:
        """Return the request with as much of that cell's start as fits, or None if even an empty cell does not."""
        cells = from_stored(cells)
        text = cells[names[0]]
        if not isinstance(text, str):
            return None
        best, low, high = None, 0, len(text) - 1
        while low <= high:
            length = min((low + high) // 2, 2 * low + 4096)  # From below, since tokenizing a huge cell is slow.
            trial = None
            with suppress(BadRequest):  # The template may need more of the cell.
                trial = self.request({**cells, **dict.fromkeys(names, text[:length])}, seed)
            if trial is None or fits(trial):
                best, low = trial or best, length + 1
            else:
                high = length - 1
        return best

    def _request_without_prompt(self) -> Request:
        question = self._question
        if question.embed is not None:
            cut = {"truncate_prompt_tokens": -1} if question.truncate else {}
            return check_body(EmbeddingBody, question.body | cut | {"input": "-"}).request(0)
        request = check_body(ChatBody, question.body | {"messages": [{"role": "user", "content": ""}]}).request(0)
        return replace(
            request,
            stopping=Stopping(max_tokens=0) if question.score else replace(request.stopping, shrink_to_fit=True),
            encoding=replace(request.encoding, add_special_tokens=question.raw),
        )

    def _prompt_of(self, cells: Cells) -> Prompt:
        question = self._question
        if question.embed is not None:
            return _text_in(question.embed, cells, "embed")
        if not self._prompt and not question.messages:  # A text is scored from its start.
            return ""
        if self._prompt:
            messages = [{"role": "user", "content": self._prompt.render(cells)}]
        else:
            messages = _conversation(question.messages or "", cells[question.messages or ""])
        if question.raw:
            return messages[0]["content"]
        if self._system:
            if messages[0]["role"] == "system":
                raise BadRequest("It has a system message already; remove that, or leave out --system.", "messages")
            messages.insert(0, {"role": "system", "content": self._system.render(cells)})
        chat = self._model_request.prompts[0]
        assert isinstance(chat, Chat)
        return replace(chat, messages=messages, may_be_plain=self._prompt is not None)

    def _check_is_used(self, columns: Sequence[str]) -> None:
        text = self._question.prompt
        if text is None:
            return
        if single := next((name for name in re.findall(r"(?<!\{)\{(\w+)\}(?!\})", text) if name in columns), None):
            hint = f"--prompt is Jinja, where {{{single}}} is plain text; for the column, write {{{{ {single} }}}}."
            if not self._read:
                raise Refused(hint)
            note(hint)
        if not self._read:
            note("--prompt names no column, so every row gets the same prompt.")


def _text_in(column: str, cells: Cells, purpose: str) -> str:
    text = cells[column]
    is_number = type(text) in (int, float) and text == text  # Data frames write NaN for a gap.
    if isinstance(text, Decimal) or (is_number and purpose == "score"):
        return str(json_value(text))
    if not isinstance(text, str) or not text.strip():
        raise BadRequest(f"`{column}` holds no text to {purpose}; fill it in.", column, "missing_required_parameter")
    return text


def _conversation(column: str, cell: Any) -> list[dict[str, Any]]:
    try:
        body = check_body(ChatBody, {"messages": parse_json(cell) if isinstance(cell, str) else json_value(cell)})
        return [message.for_template(f"messages[{at}]") for at, message in enumerate(body.messages)]
    except BadRequest as error:
        raise BadRequest(f"`{column}` must be a list of chat messages: {error}", column) from None
