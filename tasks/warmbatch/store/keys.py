"""Every key in a store. Each is written once; docs/store.md describes the records."""

import hashlib

PROBE = "create-only-probe"  # Empty. Writing it again shows whether a bucket refuses to overwrite.
FLEET = "fleet.json"
JOBS = "jobs/"
ACTIVE = "active/"  # The marks of submitted jobs that are not over: all that a controller lists.
DUE = "due/"
CHECKUPS = "checkups/"


def checkup(token: str) -> str:
    """`doctor` writes it, and deletes it again."""
    return f"{CHECKUPS}{token}"


def job_folder(job_id: str) -> str:
    return f"{JOBS}{job_id}/"


def job(job_id: str) -> str:
    return f"{JOBS}{job_id}/job.json"


def shards(job_id: str) -> str:
    return f"{JOBS}{job_id}/shards/"


def shard(job_id: str, number: int) -> str:
    return f"{shards(job_id)}{number:08}.jsonl"


def table_piece(job_id: str, number: int) -> str:
    return f"{JOBS}{job_id}/table/{number:08}.arrow"


def table_columns(job_id: str) -> str:
    return f"{JOBS}{job_id}/table/columns.json"


def manifest(job_id: str) -> str:
    """Written after all shards."""
    return f"{JOBS}{job_id}/manifest.json"


def pin(job_id: str) -> str:
    return f"{JOBS}{job_id}/pin.json"


def start(job_id: str) -> str:
    return f"{JOBS}{job_id}/start.json"


def chunks(job_id: str) -> str:
    return f"{JOBS}{job_id}/chunks/"


def chunk(job_id: str, shard_number: int, number: int) -> str:
    """Numbered from 0 without gaps."""
    return f"{chunks(job_id)}{shard_number:08}/{number:08}.jsonl"


def attempts(job_id: str, shard_number: int) -> str:
    return f"{JOBS}{job_id}/attempts/{shard_number:08}/"


def attempt(job_id: str, shard_number: int, lease_token: str) -> str:
    return f"{attempts(job_id, shard_number)}{lease_token}.json"


def report(job_id: str, shard_number: int) -> str:
    """Written after the shard's last chunk."""
    return f"{JOBS}{job_id}/reports/{shard_number:08}.json"


def end(job_id: str) -> str:
    return f"{JOBS}{job_id}/end.json"


def statistics(job_id: str) -> str:
    """Written last."""
    return f"{JOBS}{job_id}/statistics.json"


def retries(job_id: str) -> str:
    """An empty key for each job that retries this one, named by its id."""
    return f"{JOBS}{job_id}/retries/"


def marks(job_id: str) -> str:
    return f"{ACTIVE}{job_id}/"


def tombstone(job_id: str) -> str:
    return f"deleted/{job_id}"


def due(time: float, job_id: str) -> str:
    """Empty. Delete the job, or what is left of it, at this time."""
    return f"{DUE}{int(time) + 1:012}-{job_id}"


def cache(key: str) -> str:
    """What one start-up left for the next: an index, written last, the parts that it names, and claims to make them."""
    return f"cache/{key}/"


def key_history(idempotency_key: str) -> str:
    """The jobs that were submitted under one key."""
    return f"keys/{hashlib.sha256(idempotency_key.encode(errors='surrogatepass')).hexdigest()}/"


def run_history(fingerprint: str) -> str:
    """The jobs that `run` has used for one input, model and seed."""
    return f"runs/{fingerprint}/"


def entry(history: str, number: int) -> str:
    return f"{history}{number:08}.json"
