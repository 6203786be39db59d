"""Drafts of local files and folders, which are written beside their place and then take it in one step."""

import ctypes
import glob
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

NEW = "new"  # Within a folder's draft, this is the folder that is being written.
_OLD = "old"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def new_draft(path: Path) -> Path:
    """Return an unused name for a draft of the path. It ends in this process's id."""
    return path.with_name(f".{path.name}.draft.{secrets.token_hex(4)}.{os.getpid()}")


def clear_drafts(path: Path) -> None:
    """Discard the drafts of the path that killed processes have left."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.draft.*"):
        process_id = draft.suffix[1:]
        with suppress(OSError):  # It may be another user's.
            _put_back(draft, path)
            if process_id.isdecimal() and not psutil.pid_exists(int(process_id)):
                discard(draft, path)


def discard(draft: Path, path: Path) -> None:
    if draft.is_dir():
        _put_back(draft, path)
        shutil.rmtree(draft, ignore_errors=True)
    else:
        draft.unlink(missing_ok=True)


def copy_access(old: Path, new: Path) -> None:
    """Give the new file or folder the old one's group and mode, so that nobody gains the right to read it."""
    status = old.stat()
    mode = status.st_mode
    try:
        os.chown(new, -1, status.st_gid)
    except OSError:
        mode &= ~0o070  # It keeps another group, for which these rights were not meant.
    with suppress(OSError):  # Some file systems have no modes.
        new.chmod(mode)


def swap_in(draft: Path, path: Path) -> None:
    """Put the draft's new folder at the path, and leave the old one in the draft."""
    if not path.exists():
        (draft / NEW).rename(path)
    elif not exchange(draft / NEW, path):
        path.rename(draft / _OLD)
        (draft / NEW).rename(path)


def exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step, and return whether that worked. It needs Linux, and NFS cannot do it."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return bool(renameat2(_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE) == 0)


def _put_back(draft: Path, path: Path) -> None:
    """Undo a swap that stopped between its two renames."""
    if (draft / _OLD).exists() and (draft / NEW).exists() and not path.exists():
        (draft / _OLD).rename(path)
