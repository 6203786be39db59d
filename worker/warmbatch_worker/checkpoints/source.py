"""Turns a model's name into one exact set of files, without downloading the weights or importing torch."""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from warmbatch_worker.checkpoints.file_names import INNER_FOLDERS, OTHER_FILES, matches
from warmbatch_worker.checkpoints.hub import Snapshot, find_snapshot
from warmbatch_worker.errors import Refused, first_line
from warmbatch_worker.options import option_name


class CheckpointKind(NamedTuple):
    """A kind of checkpoint: a model, an adapter or 4-bit weights."""

    marker: str  # The file that makes a folder one of this kind.
    weights: tuple[str, ...]  # The patterns of its weights' files, the safest first.
    saved_by: str  # It completes a message that tells the user what folder to give.


MODEL = CheckpointKind("config.json", ("*.safetensors", "pytorch_model*.bin"), "transformers saved a model")
ADAPTER = CheckpointKind(
    "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin"), "PEFT saved an adapter"
)
INC_WEIGHTS = CheckpointKind("qconfig.json", ("quantized_weight.pt",), "Neural Compressor saved 4-bit weights")
SKELETON = MODEL._replace(weights=())  # For a worker that gets its weights later.
KINDS = MODEL, ADAPTER, INC_WEIGHTS


@dataclass(frozen=True)
class ModelSource:
    name: str
    version: str  # A commit on the Hub, or a digest of a folder's files: weights, tokenizer and chat template.
    folder: Path | None = None
    token: str | None = field(default=None, repr=False)
    trust_remote_code: bool = False
    kind: CheckpointKind = MODEL
    snapshot: Path | None = None  # Where the Hub's cache keeps this commit, or some of it.


class Models(NamedTuple):
    """All the checkpoints that one worker loads."""

    main: ModelSource
    assistant: ModelSource | None = None
    adapter: ModelSource | None = None  # It is always in a folder.
    inc_weights: ModelSource | None = None
    draft: ModelSource | None = None
    row_adapters: tuple[tuple[str, ModelSource], ...] = ()  # They are in folders, under the names that rows give.

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.row_adapters)


def find_model(
    name: str,
    revision: str | None = None,
    token: str | None = None,
    trust_remote_code: bool = False,
    kinds: tuple[CheckpointKind, ...] = (MODEL,),
) -> ModelSource:
    """Find a folder or a model on the Hub. It is taken for the first of the kinds that it can be."""
    try:
        folder = Path(name).expanduser()
        is_folder = bool(name.encode()) and folder.is_dir()
    except (OSError, RuntimeError, ValueError):
        is_folder = False
    if not is_folder:
        if token and not (token.isascii() and token.isprintable()):  # The HTTP library would quote it in its error.
            raise Refused(
                f"{option_name('token')} has a line break or another character that no token has; copy it again."
            )
        snapshot = Snapshot(name, find_snapshot(name, revision, token, [kind.marker for kind in kinds]), token)
        kind = next((kind for kind in kinds if snapshot.fetch([kind.marker])), kinds[0])
        return ModelSource(
            name=name,
            version=snapshot.folder.name,
            token=token,
            trust_remote_code=trust_remote_code,
            kind=kind,
            snapshot=snapshot.folder,
        )
    if revision:
        raise Refused(f"{option_name('revision')} is for models on the Hub, and {name!r} is a folder; leave it out.")
    if not (found := next((kind for kind in kinds if (folder / kind.marker).is_file()), None)):
        raise Refused(f"The folder {folder} has no {kinds[0].marker}; give a folder that {kinds[0].saved_by} in.")
    return ModelSource(
        name=name, version=_digest(folder, found), folder=folder, trust_remote_code=trust_remote_code, kind=found
    )


def in_a_folder(source: ModelSource) -> ModelSource:
    """Return the source with a folder that has all that loading reads."""
    if source.folder:
        return source
    _snapshot(source).fetch_model(source.kind.weights, with_small_files=source.trust_remote_code)
    return replace(source, folder=source.snapshot)


def folder_with(source: ModelSource, *, weights: bool) -> Path:
    """Return a folder that has the model's configuration and tokenizer, and its weights if they are asked for."""
    folder = in_a_folder(source if weights else replace(source, kind=SKELETON)).folder
    assert folder
    return folder


def model_files(source: ModelSource) -> dict[str, Path]:
    """Return the files that loading reads, by their names within the model."""
    folder = folder_with(source, weights=True)
    return {path.relative_to(folder).as_posix(): path for path in files_in(folder, source.kind)}


def safetensors_in(folder: Path) -> list[Path]:
    """Return the files of a model's weights, as transformers chooses them. The list is empty if they are pickled."""
    index = folder / "model.safetensors.index.json"
    if (whole := folder / "model.safetensors").is_file():
        return [whole]
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.is_file() else set()
    return sorted(folder / name for name in names)


def files_to_stage(source: ModelSource) -> tuple[dict[str, Path], list[str]]:
    """Return the files that a copy of the model needs, by name, and the names of those that it leaves out."""
    if folder := source.folder:
        files = model_files(source)
        names = _names_in(folder)
    else:
        snapshot = _snapshot(source)
        files = {
            name: snapshot.folder / name for name in snapshot.fetch_model(source.kind.weights, with_small_files=True)
        }
        names = list(snapshot.sizes)
    left_out = [name for name in names if name not in files and not name.startswith(".")]
    return files, sorted(left_out, key=lambda name: ("/" in name, name))


def optional_file(source: ModelSource, name: str) -> Path | None:
    """Return the path of one of a model's files, or None if it has no such file. A hub that cannot say is an error."""
    if ".." in Path(name).parts or Path(name).is_absolute():
        raise Refused(f"{source.name} names {name}, which is outside it; use another model.")
    if source.folder:
        return path if os.path.lexists(path := source.folder / name) else None
    snapshot = _snapshot(source)
    return snapshot.folder / name if snapshot.fetch([Path(name).as_posix()]) else None


def adapter_config(source: ModelSource) -> dict[str, Any]:
    """Return the configuration of an adapter, which must be in a folder."""
    assert source.folder
    try:
        return dict(json.loads((source.folder / ADAPTER.marker).read_bytes()))
    except (OSError, RecursionError, TypeError, ValueError) as error:
        raise Refused(f"Cannot read the {ADAPTER.marker} of {source.name}: {first_line(error)}.") from error


def _snapshot(source: ModelSource) -> Snapshot:
    assert source.snapshot
    return Snapshot(source.name, source.snapshot, source.token)


def files_in(folder: Path, kind: CheckpointKind) -> list[Path]:
    return sorted(folder / name for name in _names_in(folder) if matches(name, *kind.weights, *OTHER_FILES))


def _names_in(folder: Path) -> list[str]:
    """Return the names of a model's files. A broken link counts, as a damaged file and not an absent one."""
    try:
        inner = [path for path in folder.iterdir() if path.is_dir() and matches(path.name, *INNER_FOLDERS)]
        paths = [path for each in (folder, *inner) for path in each.iterdir() if not path.is_dir()]
    except OSError as error:
        raise Refused(f"Cannot read the model's folder {error.filename}: {error.strerror}.") from error
    return [path.relative_to(folder).as_posix() for path in paths]


def _digest(folder: Path, kind: CheckpointKind) -> str:
    if kind.weights and not any(any(folder.glob(pattern)) for pattern in kind.weights):
        raise Refused(f"The folder {folder} has no weights; it needs {' or '.join(kind.weights)}.")
    return digest_of_files(files_in(folder, kind))


def digest_of_files(paths: list[Path]) -> str:
    digest = xxhash.xxh3_128()
    try:
        for path in paths:
            digest.update(f"{path.name}:{path.stat().st_size}:".encode())
            with path.open("rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
    except OSError as error:
        raise Refused(f"Cannot read the model's file {error.filename}: {error.strerror}.") from error
    return digest.hexdigest()
