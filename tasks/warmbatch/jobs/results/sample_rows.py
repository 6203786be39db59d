"""Returns a few of a job's prompts beside their answers, read from a few shards however large the job is."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from warmbatch.formats.row import Row
from warmbatch.jobs.chunks import ChunkLog, read_results
from warmbatch.jobs.records import JobEnd, JobRecord
from warmbatch.jobs.shards import read_shard
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.request import Chat, Prompt, Request
from warmbatch_worker.result import Answer, Failure, RequestResult

_MAX_CHARACTERS = 4000
_MAX_SHARDS = 5


@dataclass(frozen=True)
class SampleRow:
    line: int
    custom_id: str | None
    prompt: str
    answer: str | None
    finish_reason: str | None
    error: str | None


def sample_rows(store: Store, job: JobRecord, count: int) -> list[SampleRow]:
    """Return up to `count` finished rows in input order. As in its output, a retry has the rows that it kept too."""
    ends = {job_id: records.read(store, keys.end(job_id), JobEnd) for job_id in [*job.ancestors, job.id]}
    begun = {int(shard) for job_id in ends for shard in islice(store.folders(keys.chunks(job_id)), _MAX_SHARDS)}
    found = chain.from_iterable(_finished(store, job, ends, shard) for shard in sorted(begun)[:_MAX_SHARDS])
    return sorted(islice(found, count), key=lambda each: each.line)


def _finished(store: Store, job: JobRecord, ends: dict[str, JobEnd | None], shard: int) -> Iterator[SampleRow]:
    """Yield the shard's rows with their latest results. `ends` has the job and those that it retries, oldest first."""
    results: dict[int, RequestResult] = {}
    for job_id, end in ends.items():
        chunks = end.chunk_counts[shard] if end and end.chunk_counts else ChunkLog(store, job_id, shard).length
        results |= read_results(store, job_id, shard, chunks)
    rows = read_shard(store, job.root_id, shard)
    return (_sample_row(row, results[row.index]) for row in rows if row.index in results)


def _sample_row(row: Row, result: RequestResult) -> SampleRow:
    prompt = _shorten(_request_text(row.request)) if row.request else ""
    if isinstance(result, Failure):
        return SampleRow(
            line=row.line, custom_id=row.custom_id, prompt=prompt, answer=None, finish_reason=None, error=result.message
        )
    answer = result.answers[0]
    if answer.choices:
        choice = answer.choices[0]
        calls = [f"{call.name}({call.arguments})" for call in choice.tool_calls or []]
        text = _shorten("\n".join(filter(None, [choice.text, *calls])))
        finish_reason = choice.finish_reason
    else:
        text = _without_choices(answer)
        finish_reason = "stop"
    return SampleRow(
        line=row.line, custom_id=row.custom_id, prompt=prompt, answer=text, finish_reason=finish_reason, error=None
    )


def _without_choices(answer: Answer) -> str:
    """Return an answer that is no text in a few words."""
    if answer.embedding is not None:
        return f"A vector of {len(answer.embedding) // 4} numbers"
    if answer.label is not None:
        return answer.label
    if answer.score is not None:
        return f"A score of {answer.score:.6g}"
    return f"A log-likelihood of {answer.log_likelihood:.6g}"


def _request_text(request: Request) -> str:
    text = _prompt_text(request.prompts[0])
    return f"query: {request.reranking.queries[0]}\ndocument: {text}" if request.reranking else text


def _prompt_text(prompt: Prompt) -> str:
    if not isinstance(prompt, Chat):
        return str(prompt)
    if len(prompt.messages) == 1:
        return str(prompt.messages[0]["content"])
    return "\n".join(f"{message['role']}: {message['content']}" for message in prompt.messages)


def _shorten(text: str) -> str:
    """Return a long text without its middle. Both ends stay, since prompts often differ only at the end."""
    half = _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
