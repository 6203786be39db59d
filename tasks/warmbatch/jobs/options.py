"""The options that say how an input is read, checked once for the command line, the client and the Celery task."""

import codecs
import difflib
import io
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from warmbatch.formats.bodies.chat import ChatBody
from warmbatch.formats.bodies.validation import check_body
from warmbatch.formats.table.prompt_spec import MAX_TOKENS, TEMPERATURE, PromptSpec
from warmbatch_worker.config.settings import flag_of
from warmbatch_worker.errors import BadRequest, Refused

Count = Annotated[int, Field(gt=0, lt=2**63)]
Text = Annotated[str, StringConstraints(min_length=1, max_length=1024)]
_Template = Annotated[str, StringConstraints(min_length=1, max_length=2**24)]

_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("stop", "min_tokens", "ignore_eos"),
)
_CONSTRAINTS = {"json_schema": "json", "regex": "regex", "choice": "choice", "grammar": "grammar"}
_FOR_ANSWERS = (*_SAMPLING, *_CONSTRAINTS, "thinking_budget")
_FOR_PROMPTS = ("system", "raw", "thinking")
_FOR_TEXT = (*_FOR_ANSWERS, *_FOR_PROMPTS)
_FOR_EMBEDDINGS = ("dimensions", "prompt_name", "prompt_prefix")
_FOR_TABLES = (*_FOR_TEXT, *_FOR_EMBEDDINGS, "id_column", "truncate", "backslash_escapes", "formula_guard")


def _codec(name: str) -> str:
    try:
        return codecs.lookup(io.TextIOWrapper(io.BytesIO(), name).encoding).name
    except LookupError:
        raise ValueError("should name a text encoding, such as cp1251 or shift_jis") from None


Encoding = Annotated[Text, AfterValidator(_codec)]


class Options(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)


class InputOptions(Options):
    prompt: _Template | None = None
    messages: Text | None = None
    embed: Text | None = None
    score: Text | None = None
    system: _Template | None = None
    raw: bool = False
    id_column: Text | None = None
    truncate: Text | None = None
    encoding: Encoding | None = None
    backslash_escapes: bool = False
    formula_guard: bool = True

    # A request's own rules check these.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    stop: list[Text] | Text | None = None
    min_tokens: int | None = None
    ignore_eos: bool = False
    json_schema: dict[str, Any] | None = None
    regex: _Template | None = None
    choice: list[Text] | None = None
    grammar: _Template | None = None
    thinking: bool | None = None
    thinking_budget: int | None = None
    dimensions: int | None = None
    prompt_name: Text | None = None
    prompt_prefix: Annotated[str, StringConstraints(max_length=2**16)] | None = None

    max_tokens: Count | None = None
    limit: Count | None = None
    offset: Annotated[int, Field(ge=0, lt=2**63)] = 0
    token_budget: Count | None = None
    reuse: Text | None = None
    adapters: list[Text] = Field(default_factory=list)  # The names by which rows may choose one.

    @property
    def is_table(self) -> bool:
        return bool(self._given("prompt", "messages", "embed", "score"))

    def question(self) -> PromptSpec | None:
        """Refuses the options that do not go together."""
        if len(kinds := self._given("prompt", "messages", "embed")) > 1:
            raise Refused(f"{kinds[0]} and {kinds[1]} cannot be combined; leave one out.")
        if not self.is_table:
            if stray := self._given(*_FOR_TABLES):
                raise Refused(f"{stray[0]} is for tables; add --prompt or --embed, or put it in a Batch file's rows.")
            return None
        if self.embed and self.adapters:
            raise Refused("Rows to embed choose no adapter; give one --adapter PATH, without a name.")
        foreign = {
            "embed": (*_FOR_TEXT, "max_tokens", "score"),
            "score": (*_FOR_ANSWERS, "max_tokens", *_FOR_EMBEDDINGS, "reuse", *_FOR_PROMPTS * (not kinds)),
            "prompt": (*_FOR_EMBEDDINGS, "reuse"),
            "messages": (*_FOR_EMBEDDINGS, "reuse", "raw"),
        }
        for kind, names in foreign.items():
            if getattr(self, kind) and (stray := self._given(*names)):
                raise Refused(f"{stray[0]} does not apply to --{kind}; leave it out.")
        if self.raw and (stray := self._given("system", "thinking", "thinking_budget")):
            raise Refused(f"{stray[0]} needs the chat template, which --raw skips; leave one out.")
        if self.thinking is False and self.thinking_budget:
            raise Refused("--no-thinking and --thinking-budget cannot be combined; leave one out.")
        body = self._values(*_FOR_EMBEDDINGS) if self.embed else self._thinking() if self.score else self._text_body()
        asked = self.prompt, self.system, self.messages, self.embed, self.id_column, self.truncate
        return PromptSpec(*asked, self.raw or not kinds, body, self.score, tuple(sorted(set(self.adapters))))

    def _thinking(self) -> dict[str, Any]:
        return {} if self.thinking is None else {"chat_template_kwargs": {"enable_thinking": self.thinking}}

    def _text_body(self) -> dict[str, Any]:
        body: dict[str, Any] = {
            "max_tokens": max(MAX_TOKENS, self.min_tokens or 0),
            "temperature": TEMPERATURE,
        } | self._values(*_SAMPLING)
        if body["temperature"] == 0 and (idle := self._given("top_p", "top_k", "min_p")):
            raise Refused(f"{idle[0]} has no effect at temperature 0, which is the default; add --temperature.")
        body |= self._thinking()
        if self.thinking or self.thinking_budget is not None:  # With a budget, a model that cannot think says so.
            body["thinking_token_budget"] = 2**31 - 1 if self.thinking_budget is None else self.thinking_budget
        if len(flags := self._given(*_CONSTRAINTS)) > 1:
            raise Refused(f"{flags[0]} and {flags[1]} cannot be combined; leave one out.")
        if flags:
            body["structured_outputs"] = {
                _CONSTRAINTS[name]: value for name, value in self._values(*_CONSTRAINTS).items()
            }
            _check_enforceable(flags[0], body["structured_outputs"])
        return body

    def _values(self, *names: str) -> dict[str, Any]:
        """Those that are not the default."""
        defaults = type(self).model_fields
        return {name: getattr(self, name) for name in names if getattr(self, name) is not defaults[name].default}

    def _given(self, *names: str) -> list[str]:
        return [flag_of(name, value) for name, value in self._values(*names).items()]


def _check_enforceable(flag: str, wishes: dict[str, Any]) -> None:
    from warmbatch_worker.text.constraints.grammars import check_constraint

    try:
        body = check_body(ChatBody, {"messages": [{"role": "user", "content": ""}], "structured_outputs": wishes})
        if constraint := body.constraint():
            check_constraint(constraint)
    except (BadRequest, TypeError) as error:
        raise Refused(f"{flag} is not valid: {error}") from None


Kind = TypeVar("Kind", bound=Options)


def check_options(kind: type[Kind], given: Mapping[str, Any]) -> Kind:
    """None stands for the default."""
    try:
        return kind.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        problem = error.errors(include_url=False)[0]
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        near = difflib.get_close_matches(name, kind.model_fields, n=1)
        raise Refused(f"There is no option {name!r}; " + (f"did you mean {near[0]!r}?" if near else "remove it."))
    rule = problem["msg"].removeprefix("Value error, ").partition(" after validation")[0]
    raise Refused(f"The option {name} is not valid: {rule[0].lower()}{rule[1:]}; it is {problem['input']!r:.80}.")
