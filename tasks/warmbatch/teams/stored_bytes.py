"""How much a team has in the store: its files, and its jobs that have ended."""

from warmbatch.storage import keys
from warmbatch.storage.store.base import Store


def record_job_size(store: Store, team: str, job_id: str) -> None:
    """The size is a key's name, so that one listing gives those of all jobs."""
    store.create(f"{keys.job_sizes(team)}{job_id}/{store.size(keys.job_folder(job_id))}", [])


def forget_job_size(store: Store, team: str, job_id: str) -> None:
    store.delete_all(f"{keys.job_sizes(team)}{job_id}/")


def measure_stored_bytes(store: Store, team: str) -> int:
    sizes = dict(key.split("/")[-2:] for key in store.list(keys.job_sizes(team)))
    return store.size(keys.team_content(team)) + sum(map(int, sizes.values()))
