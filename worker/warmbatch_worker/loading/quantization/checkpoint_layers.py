"""Gives a model that was loaded from a quantized checkpoint the layers that differ from plain ones.

Those either stay in FP8 or int8, or have expanded weights and round their inputs.
"""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warmbatch_worker.checkpoints.model import load_config, meta_model, quantized_weights
from warmbatch_worker.checkpoints.quantized.base import InputScheme, WeightFormat, short_name
from warmbatch_worker.checkpoints.quantized.formats import format_of
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.engines.fp8_linear import Fp8Linear, Fp8Support
from warmbatch_worker.engines.input_rounding import InputRounding, RoundedLinear
from warmbatch_worker.engines.int8_linear import Int8Linear
from warmbatch_worker.engines.planned.experts import ROUTERS
from warmbatch_worker.engines.planned.static.mixture import DenseExperts, make_mixtures_static
from warmbatch_worker.engines.scaled_linear import FP8
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.fit import WeightSizes
from warmbatch_worker.loading.parallel.native_shards import split_dimension
from warmbatch_worker.options import option_set_to

_MULTIPLE = 16  # The products take only such sizes.
_GROUP_SIZES = (32, 64, 128)  # The kernel for blocks takes one group at a time.
_EXPERT = re.compile(r"\.\w+\.experts\.(?:members\.)?(\d+)\.(\w+)$")
_MIXTRAL_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class _Layer(NamedTuple):
    shape: torch.Size
    inputs: InputScheme
    kept_as: torch.dtype | None  # None if it is expanded.


class CheckpointLayers:
    """It reads the configuration at once, and the weights only when they are asked for."""

    def __init__(self, resolved: ResolvedConfig) -> None:
        self._resolved = resolved
        self._source = resolved.models.main
        config = load_config(self._source)
        weight_format = format_of(self._source.name, config)
        assert weight_format
        self._format: WeightFormat = weight_format
        model = meta_model(self._source, config)
        if resolved.has_static_mixtures:
            make_mixtures_static(model)
        self._linear_layers = _linear_layers(model)

    def sizes(self, parameters: int) -> WeightSizes:
        """Return how much of a model with so many parameters stays in 8 bits, going by its configuration."""
        kept = kept_bytes = never_expanded = 0
        for name in self._linear_layers:
            layer = self._layer(name)
            if layer and layer.kept_as and not self._format.is_excluded(name):
                count = layer.shape.numel()
                kept += count
                kept_bytes += count + 4 * count // (layer.inputs.group_size or layer.shape[1])
                # Stacking the experts and splitting a layer copy the empty weights that stand in for these.
                if self._resolved.ranks == 1 and not _EXPERT.search(name):
                    never_expanded += count
        return WeightSizes(parameters - kept, kept_bytes=kept_bytes, briefly_expanded=kept - never_expanded)

    def find(self) -> set[str]:
        """Find the layers in the checkpoint's files, and return the names of the weights that stay in 8 bits."""
        weights = quantized_weights(self._source)
        assert weights
        self._weights = weights
        if self._resolved.rounds_inputs:
            self._check_names()
        self._found: dict[str, tuple[str, _Layer]] = {}
        for name, parts in self._weights.quantized.items():
            if layer := self._layer(name.removesuffix(".weight")):
                stored = parts.get("weight")
                is_as_described = stored is not None and (stored.dtype, stored.shape) == (layer.kept_as, layer.shape)
                layer = layer._replace(kept_as=layer.kept_as if is_as_described else None)
                self._found[_common_name(name.removesuffix(".weight"))] = name, layer
        return {name for name, layer in self._found.values() if layer.kept_as}

    def install(self, model: Any, rank: int, support: Fp8Support) -> None:
        """Replace the layers that `find` has found, once the model has been adapted and split."""
        paths = _paths_by_common_name(model)
        for common, (name, layer) in self._found.items():
            is_expert = bool(_EXPERT.search(common))
            is_rounded = self._resolved.rounds_inputs and not is_expert
            is_of_another_rank = is_expert and self._resolved.loader == "experts" and common not in paths
            if is_of_another_rank or not (layer.kept_as or is_rounded):
                continue
            path = paths[common]
            with self._weights.parts_of(name) as parts:
                rounding = InputRounding(layer.inputs, parts, support.largest)
                if layer.kept_as:
                    scales = self._format.weight_scales(name.removesuffix(".weight"), parts)
                    weight, scales = (self._share(path, each, rank) for each in (parts["weight"], scales))
                    _keep_in_8_bits(model, path, weight, scales, rounding, support)
                else:
                    model.set_submodule(path, RoundedLinear(model.get_submodule(path), rounding))

    def _check_names(self) -> None:
        """Refuse a model in which transformers renames or joins layers, whose inputs would then go unrounded."""
        stored = {_common_name(name.rpartition(".")[0]) for name in self._weights.names}
        if renamed := [name for name in self._linear_layers if name not in stored and not _EXPERT.search(name)]:
            raise Refused(
                f"{self._source.name} has no weights for {renamed[0]} under that name, so its inputs cannot be "
                f"rounded; use a whole checkpoint, or {option_set_to('load_format', 'expanded')}."
            )

    def _layer(self, name: str) -> _Layer | None:
        """Return None for a layer that runs as a plain one, even if it is quantized."""
        shape = self._linear_layers.get(_common_name(name))
        scheme = self._format.scheme(name)
        if shape is None or scheme.inputs is None:
            return None
        resolved = self._resolved
        # Only the experts of a static mixture are layers that we can replace.
        can_replace = resolved.has_static_mixtures or not _EXPERT.search(name)
        if resolved.keeps_int8 and scheme.has_int8_product and can_replace:
            return _Layer(shape, scheme.inputs, torch.int8)
        outputs, inputs = self._share(name, torch.empty(shape, device="meta"), rank=0).shape
        group_size = scheme.inputs.group_size
        has_whole_groups = group_size is None or (group_size in _GROUP_SIZES and inputs % group_size == 0)
        has_kernel = has_whole_groups and outputs % _MULTIPLE == inputs % _MULTIPLE == 0
        stays_fp8 = resolved.keeps_fp8 and scheme.has_fp8_product and can_replace and has_kernel
        return _Layer(shape, scheme.inputs, FP8 if stays_fp8 else None)

    def _share(self, name: str, whole: Tensor, rank: int) -> Tensor:
        """Return a rank's part of a layer's weight or scales. A scale for all of an output's inputs is not split."""
        dimension = split_dimension(name) if self._resolved.loader == "native" else None
        if dimension is None or whole.shape[dimension] == 1:
            return whole
        return whole.tensor_split(self._resolved.ranks, dimension)[rank]


def _keep_in_8_bits(
    model: Any, path: str, weight: Tensor, scales: Tensor, rounding: InputRounding, support: Fp8Support
) -> None:
    if weight.dtype == torch.int8:
        model.set_submodule(path, Int8Linear(model.get_submodule(path), weight, scales, rounding))
        return
    assert support.product
    if hasattr(model.get_submodule(path), "part"):  # The module around it adds up the ranks' outputs.
        path += ".part"
    model.set_submodule(path, Fp8Linear(model.get_submodule(path), weight, scales, rounding, support.product))


def _linear_layers(model: Any) -> dict[str, torch.Size]:
    """Return the shapes by common name. The engines read the weights of the output head and of routers themselves."""
    head = model.get_output_embeddings()
    return {
        _common_name(name): module.weight.shape
        for name, module in model.named_modules()
        if type(module) is nn.Linear and module is not head and name.rpartition(".")[2] not in ROUTERS
    }


def _paths_by_common_name(model: Any) -> dict[str, str]:
    """Return where each module is. A rank that has a share of the experts numbers them from 0."""
    first = next((each.first for each in model.modules() if isinstance(each, DenseExperts)), 0)
    return {_common_name(path, first): path for path, _ in model.named_modules()}


def _common_name(name: str, first_expert: int = 0) -> str:
    """Return a name that a layer has both in a checkpoint and in any form of the model."""
    if expert := _EXPERT.search(name):
        number = first_expert + int(expert[1])
        name = f"{name[: expert.start()]}.mlp.experts.{number}.{_MIXTRAL_NAMES.get(expert[2], expert[2])}"
    return short_name(name).replace(".shared.", ".shared_expert.")
