"""Makes the record of a new job, whether `run`, a submission, the HTTP API or a recipe asks for it."""

from warmbatch.formats.table.prompt_spec import PromptSpec
from warmbatch.jobs.records import FORMAT, JobRecord, StoredOptions, TokenLimits
from warmbatch.jobs.shards import SHARD_ROWS
from warmbatch.storage import records

_NO_LIMITS = TokenLimits()
_DEFAULT_OPTIONS = StoredOptions()


def new_job(
    *,
    now: float,
    input_name: str,
    model: str,
    model_version: str = "",
    seed: int = 0,
    shard_rows: int = SHARD_ROWS,
    limits: TokenLimits = _NO_LIMITS,
    options: StoredOptions = _DEFAULT_OPTIONS,
    input_digest: str = "",
    prompt_spec: PromptSpec | None = None,
    endpoint: str = "",
) -> JobRecord:
    """Return a record with a fresh id, in this release's format. It is not stored yet."""
    return JobRecord(
        format=FORMAT,
        id=records.new_id(now),
        created_at=now,
        input_name=input_name,
        model=model,
        model_version=model_version,
        seed=seed,
        shard_rows=shard_rows,
        limits=limits,
        options=options,
        input_digest=input_digest,
        prompt_spec=prompt_spec,
        endpoint=endpoint,
    )
