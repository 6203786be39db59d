"""The options of a job, each declared once. See `warmbatch_worker.options` for what a declaration holds.

The flags of `run`, `plan`, `submit` and `schedule add`, the client's keywords, the API's body, the Celery task and a
recipe's steps all come from these classes. `fleet.options` adds those that only a fleet has.
"""

import codecs
import io
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError

from warmbatch.formats.bodies.chat import ChatBody
from warmbatch.formats.bodies.embeddings import EmbeddingBody
from warmbatch.formats.bodies.validation import check_body
from warmbatch.formats.table.prompt_spec import MAX_TOKENS, TEMPERATURE, PromptSpec
from warmbatch.jobs.shards import SHARD_ROWS
from warmbatch.validation.problems import first_problem
from warmbatch_worker.config.settings import ENCODER_TASKS
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.options import BadOption, Option, option_name
from warmbatch_worker.request import Chunking

MAX_SAMPLES = 128

_MAX_SCORED_CHOICES = 256
_UNLIMITED_THINKING = 2**31 - 1
_ANY_MESSAGES = {"messages": [{"role": "user", "content": ""}]}


def _codec_name(name: str) -> str:
    try:
        return codecs.lookup(io.TextIOWrapper(io.BytesIO(), name).encoding).name
    except LookupError:
        raise ValueError("should name a text encoding, such as cp1251 or shift_jis") from None


def _as_pair(given: Any) -> tuple[Any, ...]:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise ValueError("should be a list of two: the query and the document")
    return tuple(given)


def _host_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", name):
        raise ValueError("should be a host name such as images.example.com, without a scheme, a port or a path")
    return name.lower()


def _schema_of_class(given: Any) -> Any:
    return given.model_json_schema() if isinstance(given, type) and issubclass(given, BaseModel) else given


if TYPE_CHECKING:
    Schema = dict[str, Any] | Any  # It reads as a dict, and may be given as a Pydantic class too.
else:
    Schema = Annotated[dict[str, Any], BeforeValidator(_schema_of_class)]
Count = Annotated[int, Field(gt=0, lt=2**63)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Text = Annotated[str, StringConstraints(min_length=1, max_length=1024)]
Encoding = Annotated[Text, AfterValidator(_codec_name)]
FormulaGuard = Annotated[bool, Option("In CSV output, put ' before a cell that a spreadsheet would run.")]
_LongText = Annotated[str, StringConstraints(min_length=1, max_length=2**24)]
_TextPair = Annotated[tuple[_LongText, _LongText], BeforeValidator(_as_pair)]


def _for_answers(help: str, metavar: str | None = None, **more: Any) -> Option:
    """Declare an option that changes answers."""
    return Option(help, metavar=metavar, changes_answers=True, **more)


class Options(BaseModel):
    """The base of all that users write: no value is converted, and no unknown name passes."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)

    def given(self, names: Collection[str]) -> dict[str, Any]:
        """Return the values of those of the named options that are not at their default."""
        fields = type(self).model_fields
        named = ((name, value) for name, value in self if name in names)
        return {name: value for name, value in named if value != fields[name].get_default(call_default_factory=True)}


class TableOptions(Options):
    """How a table's rows are read and become prompts."""

    help_panel: ClassVar[str] = "Tables"

    prompt: Annotated[
        _LongText | None, _for_answers("Each row's prompt, such as 'Translate: {{ text }}'.", "JINJA", from_file="also")
    ] = None
    messages: Annotated[Text | None, _for_answers("A column of chat messages, instead of a prompt.", "COLUMN")] = None
    embed: Annotated[_LongText | None, _for_answers("Embed this column's text, or a template's.", "COLUMN")] = None
    rerank: Annotated[
        _TextPair | None,
        _for_answers("Score each pair of these two columns or templates with a cross-encoder.", "QUERY DOCUMENT"),
    ] = None
    classify: Annotated[
        _LongText | None, _for_answers("Label this column's text, or a template's, with a classifier.", "COLUMN")
    ] = None
    image: Annotated[
        list[Text] | Text | None, _for_answers("A column of images to show before the prompt.", "COLUMN")
    ] = None
    score: Annotated[
        Text | None, _for_answers("Give the log-likelihood of this column's text, after any prompt.", "COLUMN")
    ] = None
    system: Annotated[_LongText | None, _for_answers("The system message.", "JINJA", from_file="also")] = None
    raw: Annotated[bool, _for_answers("Continue the prompt, without the chat template.")] = False
    id_column: Annotated[
        Text | None, _for_answers("Each row's own id, which seeds it instead of its position.", "COLUMN")
    ] = None
    truncate: Annotated[Text | None, _for_answers("Shorten this cell where a row is too long.", "COLUMN")] = None
    backslash_escapes: Annotated[bool, _for_answers('Read \\" as a quote in a CSV cell, as Spark writes it.')] = False
    sheet: Annotated[Text | None, _for_answers("The sheet to read of an Excel workbook.", "NAME")] = None
    output_column: Annotated[Text | None, _for_answers("The name of the answer's column.", "NAME")] = None
    n: Annotated[
        Annotated[int, Field(gt=0, le=MAX_SAMPLES)] | None,
        _for_answers("Sample N answers to each row, with a row for each.", "N"),
    ] = None
    probabilities: Annotated[bool, _for_answers("Also give the model's probability of each choice.")] = False
    formula_guard: FormulaGuard = True


class SamplingOptions(Options):
    """How tokens are drawn. Each goes into the requests under its own name, and a request's rules check its range."""

    help_panel: ClassVar[str] = "Sampling, for tables"

    temperature: Annotated[
        float | None, _for_answers(f"From 0 to 2. The default is {TEMPERATURE:g}, which is greedy.", "X")
    ] = None
    top_p: Annotated[float | None, _for_answers("Sample among the likeliest tokens that add up to this.", "X")] = None
    top_k: Annotated[int | None, _for_answers("Sample among the likeliest N tokens.", "N")] = None
    min_p: Annotated[float | None, _for_answers("Drop tokens below this share of the likeliest.", "X")] = None
    frequency_penalty: Annotated[
        float | None, _for_answers("From -2 to 2. It lowers a token each time that the answer has it.", "X")
    ] = None
    presence_penalty: Annotated[
        float | None, _for_answers("From -2 to 2. It lowers the tokens that the answer already has.", "X")
    ] = None
    repetition_penalty: Annotated[float | None, _for_answers("Above 1, it discourages repeats.", "X")] = None
    stop: Annotated[list[Text] | Text | None, _for_answers("End an answer at this text.", "TEXT")] = None
    min_tokens: Annotated[int | None, _for_answers("No answer ends before this many tokens.", "N")] = None
    ignore_eos: Annotated[bool, _for_answers("Go on past the end token.")] = False


class ConstraintOptions(Options):
    """What answers must look like. At most one may be given."""

    help_panel: ClassVar[str] = "Structured answers, for tables"

    json_schema: Annotated[
        Schema | None,
        _for_answers("Answers follow this schema, and its properties become columns.", "FILE", from_file="always"),
    ] = None
    regex: Annotated[_LongText | None, _for_answers("Answers match this regular expression.", "PATTERN")] = None
    choice: Annotated[list[Text] | None, _for_answers("The allowed answers.", "TEXT")] = None
    grammar: Annotated[
        _LongText | None, _for_answers("Answers follow this GBNF or Lark grammar.", "FILE", from_file="always")
    ] = None


class ThinkingOptions(Options):
    help_panel: ClassVar[str] = "Reasoning, for tables"

    thinking: Annotated[bool | None, _for_answers("Whether a reasoning model thinks before it answers.")] = None
    thinking_budget: Annotated[int | None, _for_answers("End the thinking after this many tokens.", "N")] = None


class MediaOptions(Options):
    """Where images may come from. Through the API, these are the server's and not a request's."""

    help_panel: ClassVar[str] = "Images"

    allowed_local_media_path: Annotated[
        Text | None, Option("Rows may name the images within this folder or s3://… address.", metavar="DIR")
    ] = None
    allowed_media_domains: Annotated[
        list[Annotated[Text, AfterValidator(_host_name)]], Option("Rows may name images on this host.", metavar="HOST")
    ] = Field(default_factory=list)


class EmbeddingOptions(Options):
    help_panel: ClassVar[str] = "Embeddings, for tables"

    dimensions: Annotated[int | None, _for_answers("Keep the first N numbers of each vector.", "N")] = None
    prompt_name: Annotated[Text | None, _for_answers("Use this one of the model's own prompts.", "NAME")] = None
    prompt_prefix: Annotated[
        Annotated[str, StringConstraints(max_length=2**16)] | None, _for_answers("Put this before each text.", "TEXT")
    ] = None


class ChunkOptions(Options):
    help_panel: ClassVar[str] = "Embeddings, for tables"

    chunk_tokens: Annotated[
        Annotated[int, Field(gt=0, lt=2**31)] | None,
        _for_answers("Split each text into chunks of at most N tokens, with a row for each.", "N"),
    ] = None
    chunk_overlap: Annotated[
        Annotated[int, Field(ge=0, lt=2**31)] | None,
        _for_answers("Each chunk repeats up to N tokens of the one before.", "N"),
    ] = None


_FOR_ANSWERS = (*SamplingOptions.model_fields, *ConstraintOptions.model_fields, "thinking_budget", "n", "probabilities")
_FOR_PROMPTS = ("system", "raw", "thinking")
_FOR_EMBEDDINGS = (*EmbeddingOptions.model_fields, *ChunkOptions.model_fields)
_FOR_TABLES = (*TableOptions.model_fields, *_FOR_ANSWERS, *_FOR_PROMPTS, *_FOR_EMBEDDINGS)


class InputOptions(
    MediaOptions, ChunkOptions, EmbeddingOptions, ThinkingOptions, ConstraintOptions, SamplingOptions, TableOptions
):
    """All that turns an input into requests."""

    help_panel: ClassVar[str] = "Job"

    encoding: Annotated[
        Encoding | None, _for_answers("The encoding of an input that is not UTF-8, such as cp1252.", "NAME")
    ] = None
    max_tokens: Annotated[
        Count | None, _for_answers(f"Replaces every row's token limit. For tables the default is {MAX_TOKENS}.", "N")
    ] = None
    # WARMBATCH_LIMIT belongs to `jobs`, and must not cut a job short.
    limit: Annotated[Count | None, Option("Take only the first N rows.", metavar="N", variable=False)] = None
    offset: Annotated[int, Field(ge=0, lt=2**63), Option("Leave out the first N rows.", metavar="N")] = 0
    token_budget: Annotated[
        Count | None, Option("Stop once the finished rows have used this many tokens.", metavar="N")
    ] = None
    reuse: Annotated[
        Text | None, Option("Take this job's results for unchanged rows. A schedule takes `last`.", metavar="JOB")
    ] = None
    # WARMBATCH_ADAPTER belongs to workers.
    adapters: Annotated[
        list[Text], _for_answers("The workers' adapters that rows choose.", "NAME", cli_name="adapter", variable=False)
    ] = Field(default_factory=list)

    @property
    def is_table(self) -> bool:
        return bool(self.prompt or self.messages or self.score or self.encoder_task)

    @property
    def encoder_task(self) -> str | None:
        """The option that asks an encoder about a table's rows, if one was given."""
        return next(iter(self.given(ENCODER_TASKS)), None)

    def prompt_spec(self) -> PromptSpec | None:
        """Return what is asked of each row of a table, or None for a Batch file. Refuse options that conflict."""
        self._refuse_together("prompt", "messages", *ENCODER_TASKS)
        if self.image and (self.raw or not self.prompt):
            needed = f"{option_name('prompt')}, in a chat template"
            self._refuse(("image",), f"needs {needed}; messages and Batch rows take `image_url` parts instead")
        if not self.is_table:
            fix = f"add {option_name('prompt')} or {option_name('embed')}, or put it in a Batch file's rows"
            self._refuse(_FOR_TABLES, f"is for tables; {fix}")
            return None
        self._refuse_idle_options()
        if self.encoder_task:
            body = self.given(EmbeddingOptions.model_fields)
            _check_ranges(EmbeddingBody, body | {"input": "-"})
        elif self.score:
            body = self._thinking_switch()
        else:
            body = self._text_body()
        return PromptSpec(
            prompt=self.prompt,
            system=self.system,
            messages=self.messages,
            embed=self.embed,
            id_column=self.id_column,
            truncate=self.truncate,
            raw=self.raw or not (self.prompt or self.messages or self.encoder_task),
            body=body,
            score=self.score,
            adapters=tuple(sorted(set(self.adapters))),
            rerank=self.rerank,
            classify=self.classify,
            chunking=self._chunking(),
            images=(self.image,) if isinstance(self.image, str) else tuple(self.image or ()),
            probabilities=self.probabilities,
            output_column=self.output_column,
        )

    def _chunking(self) -> Chunking | None:
        size = option_name("chunk_tokens")
        if self.chunk_tokens is None:
            self._refuse(("chunk_overlap",), f"needs {size}; add that")
            return None
        self._refuse_together("chunk_tokens", "truncate")
        if (self.chunk_overlap or 0) >= self.chunk_tokens:
            self._refuse(("chunk_overlap",), f"must be less than {size}; lower it")
        return Chunking(tokens=self.chunk_tokens, overlap=self.chunk_overlap or 0)

    def _refuse_idle_options(self) -> None:
        """Refuse the options that would have no effect on this kind of table job."""
        task = self.encoder_task
        if task and self.adapters:
            message = (
                f"Rows to {task} choose no adapter; leave out the names in {option_name('adapters')}, and give the "
                "worker one --adapter PATH."
            )
            raise BadOption(message, "adapters")
        if task:
            self._refuse_with(task, *_FOR_ANSWERS, *_FOR_PROMPTS, "max_tokens", "score")
        if task and not self.embed:
            self._refuse_with(task, *_FOR_EMBEDDINGS)
        if self.score:
            self._refuse_with("score", *_FOR_ANSWERS, "max_tokens", *_FOR_EMBEDDINGS)
            if not self.prompt and not self.messages:
                self._refuse_with("score", *_FOR_PROMPTS)
        if self.prompt:
            self._refuse_with("prompt", *_FOR_EMBEDDINGS)
        if self.messages:
            self._refuse_with("messages", *_FOR_EMBEDDINGS, "raw")
        if self.raw:
            reason = f"needs the chat template, which {option_name('raw')} skips; leave one out"
            self._refuse(("system", "thinking", "thinking_budget"), reason)
        if self.thinking is False and self.thinking_budget:
            self._refuse_together("thinking", "thinking_budget")

    def _thinking_switch(self) -> dict[str, Any]:
        return {} if self.thinking is None else {"chat_template_kwargs": {"enable_thinking": self.thinking}}

    def _text_body(self) -> dict[str, Any]:
        body: dict[str, Any] = {"max_tokens": max(MAX_TOKENS, self.min_tokens or 0), "temperature": TEMPERATURE}
        body |= self.given((*SamplingOptions.model_fields, "n"))
        if body["temperature"] == 0:
            reason = f"has no effect at temperature 0, which is the default; add {option_name('temperature')}"
            self._refuse(("top_p", "top_k", "min_p"), reason)
            if self.n and self.n > 1:
                self._refuse(("n",), f"would repeat one answer at temperature 0; add {option_name('temperature')}")
        if self.probabilities:
            self._check_probabilities()
        body |= self._thinking_switch()
        if self.thinking_budget is not None:
            body["thinking_token_budget"] = self.thinking_budget
        elif self.thinking:  # With a budget, a model that cannot think says so.
            body["thinking_token_budget"] = _UNLIMITED_THINKING
        _check_ranges(ChatBody, body | _ANY_MESSAGES)
        self._refuse_together(*ConstraintOptions.model_fields)
        for name, value in self.given(ConstraintOptions.model_fields).items():
            reason = f"could end an answer that breaks its constraint, {option_name(name)}; leave one out"
            self._refuse(("stop", "ignore_eos"), reason)
            body["structured_outputs"] = {"json" if name == "json_schema" else name: value}
            _check_enforceable(name, body["structured_outputs"])
        return body

    def _check_probabilities(self) -> None:
        if not self.choice:
            self._refuse(("probabilities",), f"needs the answers to choose among; add {option_name('choice')}")
        elif len(self.choice) > _MAX_SCORED_CHOICES:
            self._refuse(("probabilities",), f"takes at most {_MAX_SCORED_CHOICES} choices; give fewer")
        if self.thinking or self.thinking_budget:
            self._refuse_together("probabilities", "thinking" if self.thinking else "thinking_budget")

    def _refuse(self, names: Collection[str], reason: str) -> None:
        """Refuse the first of these options that was given."""
        for name, value in self.given(names).items():
            raise BadOption(f"{option_name(name, value)} {reason}.", name)

    def _refuse_with(self, kind: str, *names: str) -> None:
        self._refuse(names, f"does not apply to {option_name(kind)}; leave it out")

    def _refuse_together(self, *names: str) -> None:
        given = self.given(names)
        if len(given) > 1:
            first, second, *_ = (option_name(name, value) for name, value in given.items())
            raise BadOption(f"{first} and {second} cannot be combined; leave one out.", next(iter(given)))


class JobOptions(InputOptions):
    """The options of a job wherever it runs."""

    help_panel: ClassVar[str] = "Job"

    model: Annotated[
        Text | None,
        _for_answers("Replaces the rows' model: a Hub id, folder or s3://…, or the name that workers serve.", "NAME"),
    ] = None
    seed: Annotated[Seed, _for_answers("Seeds the rows that have no seed.", "N")] = 0
    max_failed: Annotated[
        Annotated[float, Field(ge=0, le=1)] | None,
        Option("Accept up to this share of failed rows, and stop past it.", metavar="FRACTION"),
    ] = None
    shard_rows: Annotated[Count, Option("The most rows in a shard.", metavar="N")] = SHARD_ROWS


def _check_ranges(body_class: type[BaseModel], body: dict[str, Any]) -> None:
    """Check a request that is made of options by a Batch row's rules, and name the option that breaks one."""
    try:
        body_class.model_validate(body)
    except ValidationError as error:
        problem = first_problem(error.errors())
        name = "thinking_budget" if problem.key == "thinking_token_budget" else str(problem.location[0])
        raise BadOption(problem.message(option_name(name)), name) from None


def _check_enforceable(name: str, structured_outputs: dict[str, Any]) -> None:
    from warmbatch_worker.text.constraints.grammars import check_constraint

    try:
        if constraint := check_body(ChatBody, _ANY_MESSAGES | {"structured_outputs": structured_outputs}).constraint():
            check_constraint(constraint)
    except (BadRequest, TypeError) as error:
        raise BadOption(f"{option_name(name)} is not valid: {error}", name) from None


Kind = TypeVar("Kind", bound=Options)


def check_options(kind: type[Kind], given: Mapping[str, Any]) -> Kind:
    """Return the options, or refuse the first that is wrong. A value of None stands for the default."""
    try:
        return kind.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        problem = first_problem(error.errors(), kind)
    name = str(problem.location[0])
    raise BadOption(problem.message(option_name(name), noun="option", spell=option_name), name)
