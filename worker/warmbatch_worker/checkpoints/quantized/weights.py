"""Gives a quantized checkpoint's tensors as those of a plain one, which any model, engine and device can take."""

import json
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor

from warmbatch_worker.checkpoints.quantized.base import Parts, WeightFormat
from warmbatch_worker.checkpoints.quantized.stacking import Maker, with_stacked_experts
from warmbatch_worker.checkpoints.source import MODEL, SKELETON, ModelSource, in_a_folder, model_files, safetensors_in
from warmbatch_worker.errors import Refused, first_line
from warmbatch_worker.options import option_name

_CACHE_SCALE = re.compile(r"\.(q|k|v|kv|prob)_(scale|zero_point)$")  # The worker's options decide the cache's type.
_NARROW_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)
_FILE_BYTES = 2**30


class QuantizedWeights:
    """The files are mapped, so a tensor is read only when it is used."""

    def __init__(self, source: ModelSource, weight_format: WeightFormat, model_type: str) -> None:
        self._source = in_a_folder(source)
        self._format = weight_format
        self._stacks_experts = model_type == "llama4_text"
        assert self._source.folder
        if not (paths := safetensors_in(self._source.folder)):
            raise Refused(f"{source.name} has no safetensors files, which quantized weights must be in; save it again.")
        self._plain: dict[str, Tensor] = {}
        self.quantized: dict[str, dict[str, Tensor]] = {}  # Each weight's parts.
        for path in paths:
            for key, tensor in safetensors.torch.load_file(path).items():
                if name := weight_format.weight_of(key):
                    self.quantized.setdefault(name, {})[key.rpartition(".")[2]] = tensor
                elif not _CACHE_SCALE.search(key):
                    self._plain[key] = tensor
        for name in self.quantized.keys() & self._plain.keys():
            self.quantized[name][name.rpartition(".")[2]] = self._plain.pop(name)
        if bare := next((key for key, tensor in self._plain.items() if tensor.dtype in _NARROW_TYPES), None):
            raise Refused(f"{source.name} has no scales for {bare}; use a whole checkpoint.")

    @property
    def names(self) -> list[str]:
        """The names of all weights, without those of scales and the like."""
        return [*self._plain, *self.quantized]

    def state_dict(
        self, dtype: torch.dtype, unread: Collection[str], is_needed: Callable[[str], bool]
    ) -> dict[str, Any]:
        """Return what `from_pretrained` takes. The `unread` weights get no values, and so take no memory."""
        makers = self._makers(dtype, unread)
        is_deferred = not transformers.__version__.startswith("4.")
        made = {name: _Deferred(makers[name]) if is_deferred else makers[name]() for name in filter(is_needed, makers)}
        return self._plain | made

    def save_expanded(self, folder: Path, dtype: torch.dtype) -> ModelSource:
        """Write a plain checkpoint, a part at a time, and return it."""
        weight_map: dict[str, str] = {}
        try:
            for name, path in model_files(replace(self._source, kind=SKELETON)).items():
                if "/" not in name and not name.endswith(".index.json"):
                    shutil.copyfile(path, folder / name)
            _forget_quantization(folder / MODEL.marker)
            for number, tensors in enumerate(self._in_parts(dtype)):
                file = f"model-{number:05}.safetensors"
                safetensors.torch.save_file(tensors, folder / file, {"format": "pt"})
                weight_map |= dict.fromkeys(tensors, file)
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        except (OSError, safetensors.SafetensorError) as error:
            raise Refused(
                f"Cannot write the expanded weights of {self._source.name} to {folder.parent} ({first_line(error)}); "
                f"give a {option_name('scratch_dir')} with more room."
            ) from error
        return replace(self._source, folder=folder)

    @contextmanager
    def parts_of(self, name: str) -> Iterator[Parts]:
        """Yield a weight's parts, and turn any error about them into a refusal that names it."""
        try:
            yield self.quantized[name]
        except KeyError as error:
            missing = f"{name.rpartition('.')[0]}.{error.args[0]}"
            raise Refused(f"{self._source.name} has no weights for {missing}; use a whole checkpoint.") from error
        except (AssertionError, IndexError, RuntimeError, ValueError, ZeroDivisionError) as error:
            raise Refused(
                f"Cannot read {name} of {self._source.name}: {first_line(error)}; use the unquantized model."
            ) from error

    def _makers(self, dtype: torch.dtype, unread: Collection[str] = ()) -> dict[str, Maker]:
        """Return a function for each quantized weight of the plain checkpoint, which makes it."""
        makers: dict[str, Maker] = {name: partial(self._expanded, name, dtype) for name in self.quantized}
        makers |= {name: partial(torch.empty, self.quantized[name]["weight"].shape, dtype=dtype) for name in unread}
        return with_stacked_experts(makers) if self._stacks_experts else makers

    def _expanded(self, name: str, dtype: torch.dtype) -> Tensor:
        with self.parts_of(name) as parts:
            return self._format.expand(name, parts).to(dtype).contiguous()

    def _in_parts(self, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
        """Yield the tensors of one file after the other. A module's are in the same file, as DeepSpeed needs them."""
        tensors: dict[str, Tensor] = {}
        size = 0
        previous = None
        makers = self._makers(dtype)
        for name in sorted([*self._plain, *makers]):
            module = name.rpartition(".")[0]
            if size > _FILE_BYTES and module != previous:
                yield tensors
                tensors = {}
                size = 0
            tensors[name] = self._plain[name] if name in self._plain else makers[name]()
            size += tensors[name].nbytes
            previous = module
        yield tensors


class _Deferred:
    """A tensor that is made when transformers 5 slices it, as it slices those in a file.

    That release stacks a mixture's experts, which would otherwise all be in memory twice.
    """

    def __init__(self, make: Maker) -> None:
        self._make = make

    def __getitem__(self, index: Any) -> Tensor:
        return self._make()[index]


def _forget_quantization(path: Path) -> None:
    config = json.loads(path.read_bytes())
    for part in (config, config.get("text_config") or {}):
        part.pop("quantization_config", None)
    path.write_text(json.dumps(config))
