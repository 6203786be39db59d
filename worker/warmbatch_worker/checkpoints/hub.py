"""Fetches one commit of a model on the Hub into a folder in the Hub's cache.

Transformers takes an optional file that it could not fetch for one that does not exist. So it is never given a Hub
id: the commit's list of files says what exists, all of that is fetched here, and anything but a 404 is an error.
The list is kept beside the cached files, so that a model that has been loaded once needs no network.
"""

import json
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from warmbatch_worker.checkpoints.file_names import OTHER_FILES, matches
from warmbatch_worker.errors import Refused, first_line
from warmbatch_worker.options import option_name

_SMALL_BYTES = 16 * 2**20
_PARALLEL_DOWNLOADS = 8
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")
_USUAL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # In the order in which transformers looks for them.


def find_snapshot(name: str, revision: str | None, token: str | None, markers: list[str]) -> Path:
    """Return the cache's folder for the commit that the revision names, which must have one of the marker files."""
    from huggingface_hub import errors, hf_hub_download

    failures: list[Exception] = []
    try:
        for marker in markers:
            try:
                return Path(hf_hub_download(name, marker, revision=revision, token=token)).parent
            except errors.EntryNotFoundError as error:
                failures.append(error)
        raise failures[0]
    except errors.HFValidationError:
        reason = "it is neither a folder nor a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct; check the name"
    except errors.GatedRepoError:
        reason = f"it is gated; accept its terms on the Hub, and set HF_TOKEN or {option_name('token')}"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}; check {option_name('revision')}"
    except errors.RepositoryNotFoundError:
        reason = (
            "no folder or hub model has that name; "
            f"check it, or set HF_TOKEN or {option_name('token')} if it is private"
        )
    except Exception as error:  # The Hub's HTTP library, and so its errors, differ from version to version.
        reason = (
            f"it is not a folder or in the cache, and the Hub gave no {markers[0]} for it "
            f"({first_line(error.__cause__ or error)}); check the name, the revision, the token and the network"
        )
    raise Refused(f"Cannot find the model {name!r}: {reason}.")


class Snapshot:
    """One commit's folder in the Hub's cache, which is filled as its files are needed."""

    def __init__(self, name: str, folder: Path, token: str | None) -> None:
        self._name = name
        self._token = token
        self.folder = folder
        self._commit = folder.name
        self._list_path = folder.parents[1] / "warmbatch" / f"{self._commit}.json"
        self.sizes = self._read_list() or self._fetch_list()  # It has all the files, by name.

    def fetch(self, names: Iterable[str]) -> list[str]:
        """Download those of the files that the commit has and the cache lacks. Return those that it has."""
        listed = sorted(self.sizes.keys() & set(names))
        lacking = [name for name in listed if not (self.folder / name).is_file()]
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            absent = [
                name for name, exists in zip(lacking, pool.map(self._download, lacking), strict=True) if not exists
            ]
        if lost := next((name for name in absent if "/" not in name and name.endswith(_WEIGHT_SUFFIXES)), None):
            raise Refused(f"The Hub lists {lost} of {self._name} and does not have it; try again later.")
        # They are dropped only for this start: a 404 that passes must not cost every later one its file.
        self.sizes = {name: size for name, size in self.sizes.items() if name not in absent}
        return [name for name in listed if name not in absent]

    def fetch_model(self, weights: tuple[str, ...], *, with_small_files: bool) -> list[str]:
        """Download what loading reads. A model's own code may read any of the small files too."""
        names = [name for name in self.sizes if matches(name, *OTHER_FILES)]
        if with_small_files:
            small = (name for name, size in self.sizes.items() if "/" not in name and size <= _SMALL_BYTES)
            names += [name for name in small if not name.endswith(_WEIGHT_SUFFIXES)]
        return self.fetch(names) + self.fetch(self._one_copy_of(weights))

    def _one_copy_of(self, weights: tuple[str, ...]) -> list[str]:
        """Return the names of one copy of the weights, since a repository may have them in several formats."""
        for usual in (name for name in _USUAL_WEIGHTS if matches(name, *weights)):
            if usual in self.sizes:
                return [usual]
            if self.fetch([index := f"{usual}.index.json"]):
                with self._explained(f"read {index}", "delete it from the Hub's cache"):
                    return list(json.loads((self.folder / index).read_bytes())["weight_map"].values())
        formats = ([name for name in self.sizes if matches(name, pattern)] for pattern in weights)
        return next(filter(None, formats), [])

    def _download(self, name: str) -> bool:
        """Download a file, and return whether it exists."""
        from huggingface_hub import errors, hf_hub_download

        with self._explained(f"get {name}", "check the network and the token, and start again"):
            try:
                hf_hub_download(self._name, name, revision=self._commit, token=self._token)
            except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):  # This 404 is not about the file.
                raise
            except Exception as error:
                replies = (getattr(each, "response", None) for each in (error, error.__cause__))
                if any(reply is not None and reply.status_code == 404 for reply in replies):
                    return False
                raise
        return True

    def _read_list(self) -> dict[str, int] | None:
        try:
            return msgspec.json.decode(self._list_path.read_bytes(), type=dict[str, int])
        except (OSError, msgspec.DecodeError):
            return None

    def _fetch_list(self) -> dict[str, int]:
        from huggingface_hub import HfApi, constants

        if constants.HF_HUB_OFFLINE:  # Another program filled the cache, and the user says that it is all there is.
            paths = (path for path in self.folder.rglob("*") if not path.is_dir())
            return {path.relative_to(self.folder).as_posix(): 0 for path in paths}
        with self._explained("list the files", "check the network, or set HF_HUB_OFFLINE=1 if the cache has them all"):
            entries = HfApi().list_repo_tree(self._name, recursive=True, revision=self._commit, token=self._token)
            sizes = {entry.path: entry.size for entry in entries if hasattr(entry, "size")}
        self._keep_list(sizes)
        return sizes

    def _keep_list(self, sizes: dict[str, int]) -> None:
        with suppress(OSError):  # The cache may be read-only.
            self._list_path.parent.mkdir(exist_ok=True)
            temporary = self._list_path.with_suffix(f".{secrets.token_hex(8)}")
            temporary.write_bytes(msgspec.json.encode(sizes))
            temporary.replace(self._list_path)

    @contextmanager
    def _explained(self, action: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = first_line(error.__cause__ or error)
            raise Refused(f"Cannot {action} of {self._name}: {cause}; {remedy}.") from error
