"""Credentials in files that may change while a process runs, as Kubernetes changes a mounted Secret."""

from contextlib import suppress
from pathlib import Path

from warmbatch_worker.errors import Refused


class SecretFiles:
    def __init__(self, folder: Path, *names: str, optional: tuple[str, ...] = ()) -> None:
        self._folder = folder
        self._names = names
        self._optional = optional
        try:
            self._last = self._read()
        except (OSError, ValueError) as error:
            cause = error.strerror.lower() if isinstance(error, OSError) and error.strerror else "it holds no text"
            raise Refused(f"Cannot read {' and '.join(names)} in {folder}: {cause}; check the Secret.") from None

    def current(self) -> list[str]:
        """Return the files' values. While the files are being replaced, return the last good ones."""
        with suppress(OSError, ValueError):
            self._last = self._read()
        return self._last

    def _read(self) -> list[str]:
        # Kubernetes swaps a link to a folder, so files that are read through its target belong together.
        folder = (self._folder / "..data").resolve() if (self._folder / "..data").is_symlink() else self._folder
        values = [_line(folder / name) for name in self._names]
        if not all(values):
            raise ValueError
        return values + [_line(folder / name) if (folder / name).exists() else "" for name in self._optional]


def _line(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig").rstrip("\r\n")
