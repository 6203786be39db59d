"""Makes folders that are removed with their process: at its end, or at the next start if it was killed."""

import atexit
import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name

_PREFIX = "warmbatch-scratch-"
_folders: list[Path] = []


def fresh_folder(parent: str | None) -> Path:
    root = Path(parent or tempfile.gettempdir()).expanduser()
    try:
        _remove_abandoned(root)
        # It gets the prefix only once it is locked, or it would look abandoned. The lock lasts as long as the process.
        unnamed = Path(tempfile.mkdtemp(dir=root))
        fcntl.flock(os.open(unnamed, os.O_RDONLY), fcntl.LOCK_EX)
        _folders.append(unnamed.rename(root / f"{_PREFIX}{unnamed.name}").absolute())
    except OSError as error:
        raise Refused(
            f"Cannot make a folder in {root}: {(error.strerror or '').lower()}; check {option_name('scratch_dir')}."
        ) from error
    return _folders[-1]


@atexit.register
def remove_scratch() -> None:
    while _folders:
        shutil.rmtree(_folders.pop(), ignore_errors=True)


def _remove_abandoned(root: Path) -> None:
    for folder in root.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(descriptor)
