"""Local files that appear whole or not at all, and plain words for what went wrong with one."""

import errno
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from warmbatch_worker.errors import Refused, WarmbatchError


def explain(error: OSError, flag: str) -> str:
    """The cause and the fix, where `flag` is what chooses another place."""
    cause = (error.strerror or str(error)).lower()
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{cause}; make room and run the same command again, which keeps what is stored"
    return f"{cause}; fix that or choose another {flag}"


def sync_folder(folder: Path) -> None:
    """Make a new name in the folder survive a power cut, where the system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_writable(path: Path, flag: str) -> None:
    """Refuse a path that `replace_whole` would fail on, before any work is spent on it."""
    try:
        if path.exists() and not path.is_file():
            raise Refused(f"Cannot write {path}: it is not a regular file; give {flag} a file name.")
        if path.exists() and not os.access(path, os.W_OK):
            raise Refused(f"Cannot write {path}: it is read-only; fix that or choose another {flag}.")
        if not path.resolve().parent.exists():
            raise Refused(f"Cannot write {path}: its folder does not exist; create it or choose another {flag}.")
        _draft_of(path).touch()
        _draft_of(path).unlink()
    except OSError as error:
        raise Refused(f"Cannot write {path}: {explain(error, flag)}.") from error


@contextmanager
def replace_whole(path: Path, flag: str) -> Iterator[BinaryIO]:
    draft = _draft_of(path)
    try:
        _sweep_drafts(draft)
        with draft.open("wb") as file:
            if path.exists():  # A private file stays private.
                with suppress(OSError):
                    draft.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path.resolve())
        sync_folder(draft.parent)
    except OSError as error:
        raise WarmbatchError(f"Cannot write {path}: {explain(error, flag)}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def _draft_of(path: Path) -> Path:
    target = path.resolve()
    return target.with_name(f".{target.name}.draft.{os.getpid()}")


def _sweep_drafts(own: Path) -> None:
    for draft in own.parent.glob(f"{glob.escape(own.stem)}.*"):
        if draft.suffix[1:].isdecimal() and not psutil.pid_exists(int(draft.suffix[1:])):
            draft.unlink(missing_ok=True)
