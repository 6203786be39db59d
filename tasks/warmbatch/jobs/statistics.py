"""A job's statistics, with the keys that docs/output.md describes."""

from dataclasses import asdict, dataclass, field
from typing import Any

from warmbatch.jobs.export import Summary
from warmbatch.jobs.records import Job
from warmbatch.jobs.totals import Totals
from warmbatch_worker.worker import Memory, Profile


@dataclass
class Effort:
    """What one command did for a job. Without rows left to run, it starts no worker."""

    totals: Totals = field(default_factory=Totals)
    prepare_seconds: float = 0.0
    run_seconds: float = 0.0
    profile: Profile | None = None
    memory: Memory | None = None


def statistics(job: Job, summary: Summary, effort: Effort) -> dict[str, Any]:
    whole, own, profile, memory = summary.totals, effort.totals, effort.profile, effort.memory
    phases = profile.startup if profile else {}
    return {
        "job": job.id,
        "model": {"name": job.model, "version": job.model_version},
        "worker": profile and {"device": profile.device, "dtype": profile.dtype, "engine": profile.engine},
        "rows": {
            "total": whole.rows,
            "succeeded": whole.succeeded,
            "failed": whole.failed,
            "cut_off": whole.cut_off,
            "reused": whole.rows - own.rows,
        },
        "tokens": {
            "prompt": whole.prompt_tokens,
            "prompt_computed": whole.prompt_computed,
            "completion": whole.completion_tokens,
        },
        "seconds": {
            "prepare": round(effort.prepare_seconds, 3),
            "startup": round(sum(phases.values()), 3),
            "run": round(effort.run_seconds, 3),
            "first_token": round(whole.first_token_seconds / whole.succeeded, 4) if whole.succeeded else None,
        },
        "startup": phases,
        "per_second": {
            "rows": round(own.rows / effort.run_seconds, 2),
            "tokens": round((own.prompt_tokens + own.completion_tokens) / effort.run_seconds, 2),
            "completion_tokens": round(own.completion_tokens / effort.run_seconds, 2),
        },
        "memory": memory and {"in_use": memory.in_use, "peak": memory.peak, "total": memory.total},
        "failures": [asdict(cause) for cause in summary.causes],
    }
