"""A file or a folder in a dataset on the Hugging Face Hub, at `hf://datasets/OWNER/NAME[@REVISION][/PATH]`."""

import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from warmbatch.errors import import_extra
from warmbatch.storage.files.base import File, matches
from warmbatch.storage.files.local import LocalFile, LocalFolder, staged_parts
from warmbatch.storage.files.ownership import LISTING, check_is_ours, listing
from warmbatch_worker.errors import Refused, WarmbatchError, first_line

_ADDRESS = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?(?:/(.*))?", re.DOTALL)
_CONVERTED = {"~parquet": "refs/convert/parquet"}  # DuckDB and Polars call that branch so.
_ATTRIBUTES = ".gitattributes"  # The Hub puts it into every repository.


@dataclass(frozen=True)
class HubPlace:
    repository: str
    revision: str | None
    path: str

    @classmethod
    def at(cls, address: str) -> "HubPlace":
        if not (match := _ADDRESS.fullmatch(address)):
            raise Refused(f"{address!r} is not an address such as hf://datasets/OWNER/NAME/train.parquet.")
        revision = match[2] and unquote(match[2])
        return cls(match[1], _CONVERTED.get(revision, revision), (match[3] or "").strip("/"))

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://datasets/{self.repository}{revision}/{self.path}".rstrip("/")


class HubFile:
    def __init__(self, place: HubPlace, commit: str | None = None) -> None:
        """A folder's files all have its `commit`, so that they are of one version."""
        self._place = place
        self._commit = commit
        self.identity = str(place)

    def __str__(self) -> str:
        return self.identity

    def open(self) -> IO[bytes]:
        place = self._place
        with _asking_hub(f"read {self}") as hub:
            revision = self._commit or place.revision
            path = hub.hf_hub_download(place.repository, place.path, repo_type="dataset", revision=revision)
        return LocalFile(Path(path)).open()

    def check_writable(self, option: str) -> None:
        raise self._not_writable(option)

    def replace_whole(self, option: str) -> AbstractContextManager[IO[bytes]]:
        raise self._not_writable(option)

    def beside(self, name: str) -> str:
        return name

    def _not_writable(self, option: str) -> Refused:
        return Refused(f"Cannot write {self}: the Hub takes only a folder; end {option} in /.")


class HubFolder:
    """Its path may end in a pattern, such as `data/train-*`. It is written in one commit."""

    def __init__(self, place: HubPlace, *, is_public: bool = False) -> None:
        self._place = place
        self._is_public = is_public
        self.identity = str(place)

    def __str__(self) -> str:
        return f"{self.identity}/"

    def files(self) -> dict[str, File]:
        place = self._place
        return {
            name: HubFile(HubPlace(place.repository, place.revision, path), self._info.sha)
            for name, (path, _) in self._entries().items()
        }

    def sizes(self) -> dict[str, int]:
        return {name: size for name, (_, size) in self._entries().items()}

    def check_writable(self, option: str) -> None:
        """Create the dataset if there is none, which also shows that the token may write."""
        if self._place.revision or "*" in self._place.path:
            raise Refused(f"Cannot write {self}: it names a revision or a pattern; give {option} a plain folder.")
        with _asking_hub(f"write {self}") as hub:
            hub.create_repo(self._place.repository, repo_type="dataset", private=not self._is_public, exist_ok=True)
        self.__dict__.pop("_info", None)
        if self._info.private == self._is_public:
            has, wanted = ("private", "public") if self._is_public else ("public", "private")
            raise Refused(
                f"Cannot write {self}: that dataset is {has}, and this one is to be {wanted}; change its visibility on "
                f"the Hub or a recipe's `output.public`, or choose another {option}."
            )
        check_is_ours(self, None, option)

    @contextmanager
    def replace_whole(self, option: str) -> Iterator[Callable[[str], File]]:
        with staged_parts() as (staging, part):
            yield part
            (staging / LISTING).write_bytes(listing(LocalFolder(staging).sizes().items()))
            self.check_writable(option)
            self._commit(staging)

    def beside(self, name: str) -> str:
        return name  # The Hub holds no store, so that is in the working directory.

    @cached_property
    def _info(self) -> Any:
        with _asking_hub(f"read {self.identity}") as hub:
            return hub.dataset_info(self._place.repository, revision=self._place.revision)

    def _entries(self) -> dict[str, tuple[str, int]]:
        """Return each file's path in the dataset and its size, by its path in the folder."""
        path = self._place.path
        folder = posixpath.dirname(path.partition("*")[0]) if "*" in path else path
        prefix = f"{folder}/" if folder else ""
        commit = self._info.sha
        with _asking_hub(f"list {self}") as hub:
            tree = hub.list_repo_tree(self._place.repository, recursive=True, revision=commit, repo_type="dataset")
            files = [each for each in tree if hasattr(each, "size") and each.path != _ATTRIBUTES]
        return {
            each.path.removeprefix(prefix): (each.path, each.size)
            for each in files
            if each.path.startswith(prefix) and ("*" not in path or matches(each.path, [path]))
        }

    def _commit(self, staged: Path) -> None:
        new = {posixpath.join(self._place.path, name): staged / name for name in LocalFolder(staged).files()}
        old = [path for path, _ in self._entries().values() if path not in new]
        with _asking_hub(f"write {self}", WarmbatchError) as hub:
            operations = [hub.CommitOperationDelete(path, is_folder=False) for path in old]
            operations += [hub.CommitOperationAdd(path, file) for path, file in new.items()]
            hub.create_commit(
                self._place.repository,
                operations,
                commit_message="Publish with warmbatch",
                repo_type="dataset",
                parent_commit=self._info.sha,  # So nothing that another has added since the check is replaced.
            )


@contextmanager
def _asking_hub(action: str, kind: type[WarmbatchError] = Refused) -> Iterator[Any]:
    hub = import_extra("huggingface_hub", "hub", "An hf:// address")
    try:
        yield hub
    except Exception as error:  # The Hub's HTTP library, and so its errors, differ from version to version.
        cause = getattr(error, "server_message", None) or first_line(error)
        raise kind(f"Cannot {action} ({cause.rstrip('.')}); check the address, the network and HF_TOKEN.") from error
