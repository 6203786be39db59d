"""Publishes new weights for a model in the store, for the workers that follow them."""

import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from warmbatch.jobs import flags
from warmbatch.jobs.records import ModelPin, find_job
from warmbatch.storage import keys, records
from warmbatch.storage.addresses import is_remote
from warmbatch.storage.archives import save_files
from warmbatch.storage.numbered_log import NumberedLog
from warmbatch.storage.store.base import Store
from warmbatch_worker.checkpoints.file_names import TEMPLATE_FOLDER
from warmbatch_worker.checkpoints.source import ADAPTER, MODEL, digest_of_files, files_in
from warmbatch_worker.errors import Refused, require
from warmbatch_worker.record import Record

FORMAT = 1


class Published(Record, frozen=True):
    """The record of one publication."""

    format: int
    version: str
    at: float
    source: str
    size: int  # In bytes.


def is_version(revision: str | None) -> bool:
    """Return whether a revision names published weights. No commit on the Hub or digest of a folder looks alike."""
    return bool(re.fullmatch("w-[0-9a-f]{16}", revision or ""))


def publish(store: Store, model: str, weights: str | Mapping[str, Any]) -> str:
    """Store the weights and return their version. The same files are the same version, which is then the newest."""
    if not isinstance(model, str) or not model.strip():
        raise Refused("The model's name is empty; give the name that its workers serve.")
    with _files_of(weights) as paths:
        version = f"w-{digest_of_files(paths)[:16]}"
        size = sum(path.stat().st_size for path in paths)
        save_files(store, keys.weights(model, version), paths)
    source = weights if isinstance(weights, str) else f"{len(weights):,} tensors"
    _publications(store, model).append(
        Published(format=FORMAT, version=version, at=time.time(), source=source, size=size)
    )
    return version


def published(store: Store, model: str) -> Iterator[Published]:
    """Return a model's publications, newest first. Each is read when it is needed."""
    return (record for _, record in _publications(store, model).newest_first())


def remove(store: Store, model: str, version: str) -> None:
    log = _publications(store, model)
    numbers = [number for number, record in log.newest_first() if record.version == version]
    if not numbers:
        raise Refused(f"{model} has no weights {version!r}; `warmbatch weights list` shows those that it has.")
    for job in filter(None, (find_job(store, job_id) for job_id in flags.of_all_jobs(store))):
        pin = records.read(store, keys.pin(job.root_id), ModelPin)
        if job.model == model and version == (pin.model_version if pin else job.options.revision):
            raise Refused(f"Job {job.id} needs the weights {version}; wait for it, or cancel it.")
    store.delete_all(keys.weights(model, version))
    for number in numbers:
        log.delete(number)


def _publications(store: Store, model: str) -> NumberedLog[Published]:
    def check(data: bytes, key: str) -> None:
        records.check_format(data, key, name=key, newest=FORMAT)

    return NumberedLog(store, keys.publications(model), Published, check=check)


@contextmanager
def _files_of(weights: str | Mapping[str, Any]) -> Iterator[list[Path]]:
    if not isinstance(weights, str):
        with tempfile.TemporaryDirectory() as scratch:
            _save_tensors(weights, path := Path(scratch, "model.safetensors"))
            yield [path]
        return
    from warmbatch.models.staging import fetch_model

    folder = fetch_model(weights) if is_remote(weights) else Path(weights).expanduser()
    if (folder / ADAPTER.marker).is_file():
        raise Refused(f"{weights} is an adapter; merge it into its model, as with PEFT's merge_and_unload().")
    if not any(any(folder.glob(pattern)) for pattern in MODEL.weights):
        raise Refused(f"{weights} is not a folder with {' or '.join(MODEL.weights)}; check the path.")
    yield [path for path in files_in(folder, MODEL) if path.parent in (folder, folder / TEMPLATE_FOLDER)]


def _save_tensors(tensors: Mapping[str, Any], path: Path) -> None:
    require("safetensors", "Publishing tensors", "worker")
    import torch
    from safetensors.torch import save_file

    is_mapping = isinstance(tensors, Mapping) and tensors
    if not is_mapping or not all(isinstance(name, str) and torch.is_tensor(each) for name, each in tensors.items()):
        raise Refused("The weights must be a folder, or tensors by name, as a model's state_dict() gives them.")
    # They are copied, since tied weights share their memory, which the format does not allow.
    copies = {name: each.detach().to("cpu", copy=True).contiguous() for name, each in tensors.items()}
    save_file(copies, path, {"format": "pt"})
