"""Local files that appear whole or not at all, and plain words for what went wrong with one."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from warmbatch.storage.files import drafts
from warmbatch.storage.files.base import File
from warmbatch.storage.files.ownership import LISTING, LegacyLayout, check_is_ours, listing
from warmbatch.storage.files.private import create_with_mode
from warmbatch_worker.errors import Refused, WarmbatchError


def explain(error: OSError, option: str) -> str:
    """Return the cause and the fix. `option` is what the user sets to choose another place."""
    cause = (error.strerror or str(error)).lower()
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{cause}; make room and run the same command again, which keeps what is stored"
    return f"{cause}; fix that or choose another {option}"


def sync_folder(folder: Path) -> None:
    """Make a new name in the folder survive a power cut, where the system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def local_copy(stream: IO[bytes], name: str) -> IO[bytes]:
    """Return a temporary file with the stream's content, for an input that can be read only once."""
    try:
        copy = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
    except OSError as error:
        raise Refused(f"Cannot copy {name} to the temporary folder: {explain(error, 'TMPDIR')}.") from error
    return copy


class LocalFile:
    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return os.fsencode(self._path).decode(errors="replace")

    @property
    def identity(self) -> str:
        return os.path.realpath(self._path)

    def open(self) -> IO[bytes]:
        try:
            file = self._path.open("rb")
        except OSError as error:
            raise Refused(f"Cannot read the input {self}: {(error.strerror or '').lower()}; check the path.") from error
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return file
        with file:
            return local_copy(file, str(self))

    def check_writable(self, option: str) -> None:
        path = Path(self.identity)
        try:
            if self._path.exists() and not self._path.is_file():
                raise Refused(f"Cannot write {self}: it is not a regular file; give {option} a file name.")
            if path.exists() and not os.access(path, os.W_OK):
                raise Refused(f"Cannot write {self}: it is read-only; fix that or choose another {option}.")
            if not path.parent.exists():
                raise Refused(f"Cannot write {self}: its folder does not exist; create it or choose another {option}.")
            draft = drafts.new_draft(path)
            draft.touch()
            draft.unlink()
        except OSError as error:
            raise Refused(f"Cannot write {self}: {explain(error, option)}.") from error

    @contextmanager
    def replace_whole(self, option: str) -> Iterator[IO[bytes]]:
        path = Path(self.identity)
        draft = drafts.new_draft(path)
        try:
            drafts.clear_drafts(path)
            mode = 0o600 if path.exists() else 0o666  # A private file stays private, from its first moment.
            with create_with_mode(draft, mode) as file:
                if path.exists():
                    drafts.copy_access(path, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            sync_folder(draft.parent)
        except OSError as error:
            raise WarmbatchError(f"Cannot write {self}: {explain(error, option)}.") from error
        finally:
            with suppress(OSError):
                draft.unlink()

    def beside(self, name: str) -> str:
        return str(self._path.parent / name)


class LocalFolder:
    def __init__(self, path: Path, legacy_layout: LegacyLayout | None = None) -> None:
        self._path = path
        self._legacy_layout = legacy_layout
        self.identity = os.path.realpath(path)

    def __str__(self) -> str:
        return f"{LocalFile(self._path)}/"

    def files(self) -> dict[str, File]:
        def refuse(error: OSError) -> None:
            if not (isinstance(error, FileNotFoundError) and error.filename == str(self._path)):
                raise Refused(f"Cannot list {error.filename}: {(error.strerror or '').lower()}; check the path.")

        walk = os.walk(self._path, onerror=refuse, followlinks=True)
        paths = (Path(folder, name) for folder, _, names in walk for name in names)
        return {path.relative_to(self._path).as_posix(): LocalFile(path) for path in paths}

    def sizes(self) -> dict[str, int]:
        return {name: (self._path / name).lstat().st_size for name in self.files()}

    def check_writable(self, option: str) -> None:
        path = Path(self.identity)
        drafts.clear_drafts(path)
        check_is_ours(self, self._legacy_layout, option)
        if os.path.ismount(path) or path == Path.cwd():
            raise Refused(f"Cannot write {self}: it cannot be replaced whole; give {option} a new folder inside it.")
        LocalFile(path.with_name(f"{path.name}.probe")).check_writable(option)

    @contextmanager
    def replace_whole(self, option: str) -> Iterator[Callable[[str], File]]:
        path = Path(self.identity)
        draft = drafts.new_draft(path)
        new = draft / drafts.NEW

        def part(name: str) -> File:
            (new / name).parent.mkdir(exist_ok=True)
            return LocalFile(new / name)

        try:
            drafts.clear_drafts(path)
            draft.mkdir(0o700, parents=True)
            new.mkdir()
            if path.exists():
                drafts.copy_access(path, new)
            yield part
            content = listing(LocalFolder(new).sizes().items())
            with part(LISTING).replace_whole(option) as file:
                file.write(content)
            check_is_ours(self, self._legacy_layout, option)
            drafts.swap_in(draft, path)
            sync_folder(path.parent)
        except OSError as error:
            raise WarmbatchError(f"Cannot write {self}: {explain(error, option)}.") from error
        finally:
            with suppress(OSError):  # Then the next command that writes this folder tries again.
                drafts.discard(draft, path)

    def beside(self, name: str) -> str:
        return str(Path(self.identity).parent / name)


@contextmanager
def staged_parts() -> Iterator[tuple[Path, Callable[[str], File]]]:
    """Yield a temporary folder for parts that will be uploaded, and a function that gives a file in it by name."""
    with tempfile.TemporaryDirectory(prefix="warmbatch-") as staging:

        def part(name: str) -> File:
            Path(staging, name).parent.mkdir(exist_ok=True)
            return LocalFile(Path(staging, name))

        yield Path(staging), part
