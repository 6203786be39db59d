"""Folders and files that only their owner can read."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


def make_private_folder(folder: Path) -> None:
    """Make the folder and any missing parents for this user alone. Those that exist keep their mode."""
    if not folder.is_dir():
        make_private_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)


def ignore_in_git(folder: Path) -> None:
    """Keep all of the folder out of git, unless it has rules of its own."""
    with suppress(FileExistsError), (folder / ".gitignore").open("x") as file:
        file.write("*\n")


def create_with_mode(path: Path, mode: int) -> BinaryIO:
    """Open a new file that has at most these permissions from its first moment. It fails if the path exists."""
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


def write_private(path: Path, text: str) -> None:
    """Write a new file, since someone may be able to read an old one, or have it open."""
    path.unlink(missing_ok=True)
    with create_with_mode(path, 0o600) as file:
        file.write(text.encode())
