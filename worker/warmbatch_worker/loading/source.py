"""Turns a model's name into one exact set of files, without downloading the weights or importing torch."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from warmbatch_worker.errors import Refused, first_line


class Kind(NamedTuple):
    marker: str  # The file that makes a folder one of this kind.
    weights: tuple[str, ...]  # The safest first.
    saved_by: str


MODEL = Kind("config.json", ("*.safetensors", "pytorch_model*.bin"), "transformers saved a model")
ADAPTER = Kind("adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin"), "PEFT saved an adapter")
INC_WEIGHTS = Kind("qconfig.json", ("quantized_weight.pt",), "Neural Compressor saved 4-bit weights")
SKELETON = MODEL._replace(weights=())  # For a worker that gets its weights later.
KINDS = MODEL, ADAPTER, INC_WEIGHTS

MODULE_FOLDER = "[0-9]_*"  # Of sentence-transformers, such as 1_Pooling.
# Not every JSON or text file: a folder may also hold a job's input or its statistics.
_OTHER_FILES = (
    "*config.json",
    "*.index.json",
    "*token*.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "*.model",
    "*.py",
    "modules.json",
    "config_sentence_transformers.json",
    *(f"{MODULE_FOLDER}/{name}" for name in ("config.json", "model.safetensors", "pytorch_model.bin")),
)


@dataclass(frozen=True)
class ModelSource:
    name: str
    version: str  # A commit on the hub, or a digest of a folder's files: weights, tokenizer and chat template.
    folder: Path | None = None
    token: str | None = field(default=None, repr=False)
    trust_remote_code: bool = False
    kind: Kind = MODEL


class Models(NamedTuple):
    main: ModelSource
    assistant: ModelSource | None = None
    adapter: ModelSource | None = None  # Always in a folder.
    inc_weights: ModelSource | None = None
    draft: ModelSource | None = None
    row_adapters: tuple[tuple[str, ModelSource], ...] = ()  # By the name that rows give; always in folders.

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.row_adapters)


def find_model(
    name: str,
    revision: str | None = None,
    token: str | None = None,
    trust_remote_code: bool = False,
    kinds: tuple[Kind, ...] = (MODEL,),
) -> ModelSource:
    """It is taken for the first of the kinds that it can be."""
    try:
        folder = Path(name).expanduser()
        is_folder = bool(name.encode()) and folder.is_dir()
    except (OSError, RuntimeError, ValueError):
        is_folder = False
    if not is_folder:
        if token and not (token.isascii() and token.isprintable()):  # The HTTP library would quote it in its error.
            raise Refused("--token has a line break or another character that no token has; copy it again.")
        commit, kind = _commit(name, revision, token, kinds)
        return ModelSource(name, commit, None, token, trust_remote_code, kind)
    if revision:
        raise Refused(f"--revision is for models on the hub, and {name!r} is a folder; leave it out.")
    if not (found := next((kind for kind in kinds if (folder / kind.marker).is_file()), None)):
        raise Refused(f"The folder {folder} has no {kinds[0].marker}; give a folder that {kinds[0].saved_by} in.")
    return ModelSource(name, _digest(folder, found), folder, None, trust_remote_code, found)


def in_a_folder(source: ModelSource) -> ModelSource:
    """With all that loading reads downloaded."""
    if source.folder:
        return source
    from huggingface_hub import list_repo_files, snapshot_download

    try:
        where: dict[str, Any] = {"revision": source.version, "token": source.token}
        names, formats = list_repo_files(source.name, **where), source.kind.weights
        weights = [pattern for pattern in formats if any(Path(name).match(pattern) for name in names)][:1]
        folder = snapshot_download(
            source.name, allow_patterns=[*weights, *_OTHER_FILES], ignore_patterns=["[!0-9]*/*"], **where
        )
    except Exception as error:
        raise Refused(
            f"Cannot download {source.name}: {first_line(error)}; check the network and the token."
        ) from error
    return replace(source, folder=Path(folder))


def model_files(source: ModelSource) -> dict[str, Path]:
    """By their names within the model."""
    folder = in_a_folder(source).folder
    assert folder
    return {path.relative_to(folder).as_posix(): path for path in files_in(folder, source.kind)}


def files_beside_weights(source: ModelSource) -> list[Path]:
    """Its configuration and its tokenizer."""
    files = model_files(replace(source, kind=SKELETON))
    return [path for name, path in files.items() if "/" not in name and not name.endswith(".index.json")]


def optional_file(source: ModelSource, name: str) -> Path | None:
    """None only if the model has no such file. A hub that cannot say is an error."""
    if ".." in Path(name).parts or Path(name).is_absolute():
        raise Refused(f"{source.name} names {name}, which is outside it; use another model.")
    if source.folder:
        return path if (path := source.folder / name).is_file() else None
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if known := try_to_load_from_cache(source.name, name, revision=source.version):
        return Path(known) if isinstance(known, str) else None
    try:
        return Path(hf_hub_download(source.name, name, revision=source.version, token=source.token))
    except Exception as error:
        replies = (getattr(each, "response", None) for each in (error, error.__cause__))  # A mirror's is the cause.
        if any(reply is not None and reply.status_code == 404 for reply in replies):
            return None
        raise Refused(f"Cannot get {name} of {source.name}: {first_line(error)}; check the network.") from error


def adapter_config(source: ModelSource) -> dict[str, Any]:
    """The source must be in a folder."""
    assert source.folder
    try:
        return dict(json.loads((source.folder / ADAPTER.marker).read_bytes()))
    except (OSError, RecursionError, TypeError, ValueError) as error:
        raise Refused(f"Cannot read the {ADAPTER.marker} of {source.name}: {first_line(error)}.") from error


def _commit(name: str, revision: str | None, token: str | None, kinds: tuple[Kind, ...]) -> tuple[str, Kind]:
    from huggingface_hub import errors, hf_hub_download

    try:
        for kind in kinds:
            try:
                return Path(hf_hub_download(name, kind.marker, revision=revision, token=token)).parent.name, kind
            except errors.EntryNotFoundError:
                if kind == kinds[-1]:
                    raise
        raise AssertionError
    except errors.HFValidationError:
        reason = "it is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct; check the name"
    except errors.GatedRepoError:
        reason = "it is gated; accept its terms on the hub, and set HF_TOKEN or --token"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}; check --revision"
    except errors.RepositoryNotFoundError:
        reason = "no folder or hub model has that name; check it, or set HF_TOKEN or --token if it is private"
    except Exception as error:  # The hub's HTTP library, and so its errors, differ from version to version.
        reason = (
            f"it is not a folder or in the cache, and the hub gave no {kinds[0].marker} for it "
            f"({first_line(error.__cause__ or error)}); check the name, the revision, the token and the network"
        )
    raise Refused(f"Cannot find the model {name!r}: {reason}.")


def files_in(folder: Path, kind: Kind) -> list[Path]:
    return sorted({path for pattern in (*kind.weights, *_OTHER_FILES) for path in folder.glob(pattern)})


def _digest(folder: Path, kind: Kind) -> str:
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
