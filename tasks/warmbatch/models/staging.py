"""Copies a model's files to a prefix in a bucket, and back. Its configuration goes last, so half a model is none."""

import fcntl
import logging
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from warmbatch.concurrency import in_parallel
from warmbatch.errors import store_errors_refused
from warmbatch.storage.addresses import split_remote
from warmbatch.storage.files.local import explain
from warmbatch.storage.s3.client import Bucket, ObjectWriter
from warmbatch_worker.checkpoints.file_names import INNER_FOLDERS, matches
from warmbatch_worker.checkpoints.source import KINDS
from warmbatch_worker.errors import Refused
from warmbatch_worker.startup_cache import digest_of

log = logging.getLogger(__name__)

_MARKERS = [kind.marker for kind in KINDS]
_PARALLEL_TRANSFERS = 4


def stage_model(files: Callable[[], dict[str, Path]], address: str) -> None:
    """Upload a model. `files` may download it, so it is called only once the address is known to be free."""
    name, prefix = split_remote(address)
    bucket = Bucket(name)
    with store_errors_refused():
        present = {key.removeprefix(prefix) for key in _etags(bucket, prefix)}
    if present.intersection(_MARKERS):
        raise Refused(f"{address} already holds a model, which workers may be reading; choose another address.")
    paths = files()
    if strays := sorted(present - paths.keys() - {""}):
        raise Refused(f"{address} holds {strays[0]}, which is not this model's; choose an empty address.")
    last = next(marker for marker in _MARKERS if marker in paths)
    for _ in in_parallel(
        lambda each: _upload(bucket, prefix + each, paths[each]), paths.keys() - {last}, _PARALLEL_TRANSFERS
    ):
        pass
    _upload(bucket, prefix + last, paths[last])


def fetch_model(address: str) -> Path:
    """Return a local copy of a staged model, which is kept for as long as the bucket's files are the same."""
    name, prefix = split_remote(address)
    bucket = Bucket(name)
    with store_errors_refused():
        tags = {key: tag for key, tag in _etags(bucket, prefix).items() if key.rpartition("/")[2].strip(".")}
        if not any(prefix + marker in tags for marker in _MARKERS):
            raise Refused(f"{address} has no {_MARKERS[0]}; check the address, or fill it with `warmbatch stage`.")
        models = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "warmbatch/models"
        folder = models / digest_of([name, tags])
        try:
            if not folder.is_dir():
                _download_all(bucket, prefix, list(tags), folder)
        except OSError as error:
            raise Refused(
                f"Cannot keep a copy of {address} in {models}: {explain(error, 'XDG_CACHE_HOME')}."
            ) from error
    return folder


def _etags(bucket: Bucket, prefix: str) -> dict[str, str]:
    """Return the ETags of a model's files, by key."""
    inner = (each for each in bucket.folders(prefix) if matches(each[len(prefix) : -1], *INNER_FOLDERS))
    return {key: tag for folder in (prefix, *inner) for key, tag in bucket.tags(folder).items()}


def _upload(bucket: Bucket, key: str, path: Path) -> None:
    with path.open("rb") as file, ObjectWriter(bucket, key) as upload:
        shutil.copyfileobj(file, upload, 2**20)
        upload.finish()


def _download_all(bucket: Bucket, prefix: str, keys: list[str], folder: Path) -> None:
    """Make the copy that the workers of one machine share, unless another of them has made it meanwhile."""
    draft = folder.with_suffix(".draft")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.is_dir():
            log.info(f"Downloading {len(keys)} files from s3://{bucket.name}.")
            draft.mkdir(exist_ok=True)
            for _ in in_parallel(partial(_download, bucket, prefix, draft), keys, _PARALLEL_TRANSFERS):
                pass
            draft.rename(folder)


def _download(bucket: Bucket, prefix: str, folder: Path, key: str) -> None:
    if (stream := bucket.read(key)) is None:
        raise Refused(f"s3://{bucket.name}/{key} vanished during the download; try again.")
    (path := folder / key.removeprefix(prefix)).parent.mkdir(exist_ok=True)
    with stream, path.open("wb") as file:
        shutil.copyfileobj(stream, file, 2**20)
        file.flush()
        os.fsync(file.fileno())
