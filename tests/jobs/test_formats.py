"""What every job format does, with results that are stored by hand in place of a model's."""

import json
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from support.batches import read_lines
from warmbatch.errors import BadInput
from warmbatch.formats.row import Row, RowTerms
from warmbatch.formats.text_files import LineFile, open_lines
from warmbatch.jobs.chunks import ChunkLog
from warmbatch.jobs.create.inputs import open_input, shard_input
from warmbatch.jobs.create.new_job import new_job
from warmbatch.jobs.formats import registry
from warmbatch.jobs.formats.base import Input, JobFormat
from warmbatch.jobs.formats.registry import format_for_options, format_of_job
from warmbatch.jobs.options import InputOptions
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.records import FORMAT, JobRecord, TokenLimits, write_job
from warmbatch.jobs.results.merged import RetryChain
from warmbatch.jobs.results.objects import Result
from warmbatch.jobs.shards import read_shard, shard_rows_by_text
from warmbatch.storage import keys, records
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.errors import Refused
from warmbatch_worker.request import Constraint, Request
from warmbatch_worker.result import Answer, Choice, Failure, Success, ToolCall

HELLO = [{"role": "user", "content": "Hi"}]
CALL = Choice("", "stop", 1, tool_calls=[ToolCall("f", "{}")])
VECTOR = Answer([], embedding=array("f", [0.5, -2]).tobytes())


def success(answer):
    return Success([answer], prompt_tokens=1, completion_tokens=1, prompt_computed=1, first_token_seconds=0)


def text(content, finish_reason="stop"):
    return Answer([Choice(content, finish_reason, 1)])


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path / "store")


def answered_job(store, path, options, results):
    with open_input(str(path), options, "model") as source:
        job = JobRecord(
            format=FORMAT,
            id=records.new_id(1.0),
            created_at=1.0,
            input_name=source.name,
            model=source.model,
            model_version="",
            seed=0,
            shard_rows=100,
            limits=TokenLimits(),
            prompt_spec=source.prompt_spec,
            endpoint=source.endpoint,
        )
        write_job(store, job)
        shard_input(store, job, source)
    ChunkLog(store, job.id, 0).append(dict(enumerate(results)))
    return job


@pytest.mark.parametrize(
    ("url", "body", "answer", "expected"),
    [
        ("/v1/chat/completions", {"messages": HELLO}, text("a", "length"), ("a", "length", None)),
        ("/v1/chat/completions", {"messages": HELLO}, Answer([CALL]), (None, "stop", None)),
        ("/v1/completions", {"prompt": "p"}, Answer([Choice("a", "stop", 1)], prompt_text="p"), ("pa", "stop", None)),
        ("/v1/embeddings", {"input": "p"}, VECTOR, (None, "stop", [0.5, -2])),
        ("/v1/embeddings", {"input": "p", "encoding_format": "base64"}, VECTOR, (None, "stop", [0.5, -2])),
        ("/v1/responses", {"input": "p"}, text("a", "length"), ("a", "length", None)),
        ("/v1/responses", {"input": "p"}, Answer([CALL]), (None, "tool_calls", None)),
    ],
)
def test_a_batch_result_has_its_first_answer_and_its_exported_line(store, tmp_path, url, body, answer, expected):
    path = tmp_path / "in.jsonl"
    path.write_text("".join(json.dumps({"custom_id": name, "url": url, "body": body}) + "\n" for name in "ab"))
    job = answered_job(store, path, InputOptions(), [success(answer), Failure("invalid_value", "It is wrong.")])
    good, bad = format_of_job(job).results(store, job)
    assert (good.text, good.finish_reason, good.embedding) == expected
    assert (bad.custom_id, bad.text, bad.error) == ("b", None, "Line 2: It is wrong.")
    format_of_job(job).export(store, job, str(tmp_path / "out.jsonl"))
    assert read_lines(tmp_path / "out.jsonl") == [good.line, bad.line]


class LinesOptions(InputOptions):
    lines: bool = False


@dataclass(kw_only=True, eq=False)
class LinesInput(Input):
    file: LineFile

    def _rows(self, seed):
        for index, line in enumerate(self.file.lines()):
            yield Row(index, line.number, line.text, request=Request([line.text], seed))


class LinesFormat(JobFormat):
    """A third format: a prompt on each line, and an answer on each line."""

    name = "A text file"
    row_terms = RowTerms(unit="line", preposition="on", id_name="prompt")
    file_types = ("csv",)

    def is_chosen_by(self, options):
        return getattr(options, "lines", False)

    def is_format_of(self, job):
        return job.endpoint == "lines"

    @contextmanager
    def open_input(self, source, options, model, expected) -> Iterator[Input]:
        ((_, place),) = self.input_files(source)
        with open_lines(place) as file:
            yield LinesInput(
                format=self,
                options=options,
                name=file.name,
                model=model,
                task="generate",
                endpoint="lines",
                digest=file.digest(),
                file=file,
            )

    def export(self, store, job, address, *, formula_guard=True, placeholder=None):
        self.output_at(address).write(f"{result.text}\n".encode() for result in self.results(store, job))
        return ResultSummary()

    def results(self, store, job):
        for row, result, _ in sorted(RetryChain(store, job).rows(), key=lambda merged: merged.row.index):
            choice = result.answers[0].choices[0]
            yield Result(row.custom_id, choice.text, choice.finish_reason, error=None, line={})


def test_a_third_format_needs_only_its_place_in_the_list(store, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "FORMATS", [LinesFormat(), *registry.FORMATS])
    options = LinesOptions(lines=True)
    path, output = tmp_path / "in.txt", tmp_path / "out.csv"
    with pytest.raises(Refused, match=r"End the output in \.csv;"):
        format_for_options(options).check_output(str(tmp_path / "out.jsonl"))

    path.write_text("z\ny\n")
    job = answered_job(store, path, options, [success(text("Z")), success(text("Y"))])
    format_of_job(job).export(store, job, str(output))
    assert output.read_text() == "Z\nY\n"

    path.write_text("z\n\nz\n")
    with pytest.raises(BadInput, match="The prompt 'z' is on line 1 and again on line 3"):
        answered_job(store, path, options, [])


@pytest.mark.parametrize(("job_format", "is_in_rows"), [(4, True), (FORMAT, False)])
def test_a_long_constraint_leaves_the_rows_only_if_every_worker_can_find_it(tmp_path, job_format, is_in_rows):
    store = DirectoryStore(tmp_path)
    job = replace(new_job(now=0, input_name="in", model="m"), format=job_format)
    rows = [Row(0, 1, "a", Request(["a"], 0, constraint=Constraint("regex", "x" * 999)))]
    shard_rows_by_text(store, job, rows)
    assert (store.size(keys.shards(job.id)) > 999, read_shard(store, job.id, 0)) == (is_in_rows, rows)
