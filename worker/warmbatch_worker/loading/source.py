"""Turns a model's name into one exact set of files, without downloading the weights or importing torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from warmbatch_worker.errors import Refused, first_line

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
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
)


@dataclass(frozen=True)
class ModelSource:
    name: str
    version: str  # A commit on the hub, or a digest of a folder's files: weights, tokenizer and chat template.
    folder: Path | None = None
    token: str | None = field(default=None, repr=False)
    trust_remote_code: bool = False


def find_model(
    name: str, revision: str | None = None, token: str | None = None, trust_remote_code: bool = False
) -> ModelSource:
    try:
        folder = Path(name).expanduser()
        is_folder = bool(name.encode()) and folder.is_dir()
    except (OSError, RuntimeError, ValueError):
        is_folder = False
    if not is_folder:
        if token and not (token.isascii() and token.isprintable()):  # The HTTP library would quote it in its error.
            raise Refused("--token has a line break or another character that no token has; copy it again.")
        return ModelSource(name, _commit(name, revision, token), None, token, trust_remote_code)
    if revision:
        raise Refused(f"--revision is for models on the hub, and {name!r} is a folder; leave it out.")
    return ModelSource(name, _digest(folder), folder, None, trust_remote_code)


def model_files(source: ModelSource) -> list[Path]:
    """All that loading reads, downloaded if need be."""
    folder = source.folder
    if folder is None:
        from huggingface_hub import list_repo_files, snapshot_download

        try:
            where: dict[str, Any] = {"revision": source.version, "token": source.token}
            is_safe = any(name.endswith(".safetensors") for name in list_repo_files(source.name, **where))
            patterns = [_WEIGHTS[0 if is_safe else 1], *_OTHER_FILES]
            folder = Path(snapshot_download(source.name, allow_patterns=patterns, ignore_patterns=["*/*"], **where))
        except Exception as error:
            raise Refused(
                f"Cannot download {source.name}: {first_line(error)}; check the network and the token."
            ) from error
    return sorted({path for pattern in (*_WEIGHTS, *_OTHER_FILES) for path in folder.glob(pattern)})


def _commit(name: str, revision: str | None, token: str | None) -> str:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision, token=token)).parent.name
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
            f"it is not a folder or in the cache, and the hub gave no config.json for it "
            f"({first_line(error.__cause__ or error)}); check the name, the revision, the token and the network"
        )
    raise Refused(f"Cannot find the model {name!r}: {reason}.")


def _digest(folder: Path) -> str:
    weights = {path for pattern in _WEIGHTS for path in folder.glob(pattern)}
    if not (folder / "config.json").is_file():
        raise Refused(f"The folder {folder} has no config.json; give a folder that transformers saved a model in.")
    if not weights:
        raise Refused(f"The folder {folder} has no weights; it needs .safetensors files or pytorch_model.bin.")
    digest = xxhash.xxh3_128()
    try:
        for path in sorted(weights.union(*map(folder.glob, _OTHER_FILES))):
            digest.update(f"{path.name}:{path.stat().st_size}:".encode())
            with path.open("rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
    except OSError as error:
        raise Refused(f"Cannot read the model's file {error.filename}: {error.strerror}.") from error
    return digest.hexdigest()
