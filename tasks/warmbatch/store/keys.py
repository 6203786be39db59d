"""Every key in a store. Each is written once; docs/store.md describes the records."""

PROBE = "create-only-probe"  # Empty. Writing it again shows whether a bucket refuses to overwrite.


def job(job_id: str) -> str:
    return f"jobs/{job_id}/job.json"


def shard(job_id: str, number: int) -> str:
    return f"jobs/{job_id}/shards/{number:08}.jsonl"


def manifest(job_id: str) -> str:
    """Written after all shards."""
    return f"jobs/{job_id}/manifest.json"


def pin(job_id: str) -> str:
    return f"jobs/{job_id}/pin.json"


def chunk(job_id: str, shard_number: int, number: int) -> str:
    """Numbered from 0 without gaps."""
    return f"jobs/{job_id}/chunks/{shard_number:08}/{number:08}.jsonl"


def end(job_id: str) -> str:
    return f"jobs/{job_id}/end.json"


def statistics(job_id: str) -> str:
    return f"jobs/{job_id}/statistics.json"


def run_history(fingerprint: str) -> str:
    """The jobs that `run` has used for one input, model and seed."""
    return f"runs/{fingerprint}/"


def run_entry(fingerprint: str, number: int) -> str:
    return f"{run_history(fingerprint)}{number:08}.json"
