"""A call of an operator, apart from its buffers. Equal calls are one object, which caches what it finds out."""

import functools
import hashlib
from typing import NamedTuple

import torch

from habana_frameworks.card.collectives import run_collective
from habana_frameworks.card.narrowing import narrow
from habana_frameworks.card.tensors import CPU, META, Layout, layout_of

# The bridge passes these operators' numbers as tensors, so another value needs no other recipe.
_NUMBERS_AS_TENSORS = {"div", "eq", "fill", "ge", "gt", "le", "lt", "ne"}


class Operand(NamedTuple):
    """Stands for a tensor among a call's arguments."""

    index: int


_FILLED = {Operand, tuple, torch.device}


class _Parameter(NamedTuple):
    name: str
    is_tensor: bool
    is_written: bool
    is_out: bool


@functools.cache
def _parameters(operator):
    return [
        _Parameter(
            each.name, str(each.type) == "Tensor", bool(each.alias_info and each.alias_info.is_write), each.is_out
        )
        for each in operator._schema.arguments
    ]


class Call:
    def __init__(self, operator, arguments, keywords, layouts):
        self.operator, self.arguments, self.keywords, self.layouts = operator, arguments, keywords, layouts
        self.name = operator.__name__.partition(".")[0]
        self.is_allocation = self.name in ("empty", "empty_strided")
        self.is_collective = operator.namespace == "c10d"
        parameters, named = _parameters(operator), dict(keywords)
        self._given = list(zip(parameters, arguments, strict=False))
        self._given += [(each, named[each.name]) for each in parameters if each.name in named]
        self.written = {
            index for each, value in self._given if each.is_written or self.is_collective for index in _indices(value)
        }
        self.outs = {index for each, value in self._given if each.is_out for index in _indices(value)}

    def bind(self, tensors, device):
        arguments = _fill(self.arguments, tensors, device)
        return arguments, {name: _fill(value, tensors, device) for name, value in self.keywords}

    def compute(self, tensors):
        """Run it on CPU tensors. Return its result, and the new tensors in that."""
        arguments, keywords = self.bind(tensors, CPU)
        if self.is_collective:
            return run_collective(self.operator, arguments, keywords), []
        result = _on_cpu(self, arguments, keywords)
        made = new_tensors(tensors, result)
        for values in (*made, *(tensors[index] for index in self.written)):
            narrow(values)
        return result, made

    @functools.cached_property
    def on_meta(self):
        """Return its inputs and its result as meta tensors."""
        tensors = [layout.on_meta() for layout in self.layouts]
        if self.is_collective:
            return tensors, None
        arguments, keywords = self.bind(tensors, META)
        return tensors, self.operator._op(*arguments, **keywords)

    @functools.cached_property
    def predicted(self) -> tuple[Layout, ...]:
        return tuple(map(layout_of, new_tensors(*self.on_meta)))

    @functools.cached_property
    def needs_values(self):
        """Say whether the host must see values to know the result, or its shape."""
        if self.name in ("index", "index_put", "index_put_"):
            return any(self.layouts[index].dtype is torch.bool for index in _indices(self.arguments[1]))
        if self.name == "repeat_interleave":
            return dict(self.keywords).get("output_size") is None
        return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(self.operator.tags))

    @functools.cached_property
    def signature(self):
        """Return what a recipe depends on, as a digest that is the same in every process."""
        has_number_tensors = self.name.rstrip("_") in _NUMBERS_AS_TENSORS
        constants = [
            value
            for parameter, value in self._given
            if not isinstance(value, torch.ScriptObject | torch.Generator)
            and not (isinstance(value, int | float) and (has_number_tensors or parameter.is_tensor))
        ]
        return hashlib.sha1(f"{self.operator}{constants}{self.layouts}".encode()).hexdigest()


_calls = {}


def forget():
    """Drop the cached calls. Those of many models would slow down every garbage collection."""
    _calls.clear()


def describe(operator, arguments, keywords):
    """Return the call, and the tensors among its arguments."""
    tensors = []
    described = _extract(arguments, tensors)
    named = tuple(zip(keywords, _extract(keywords.values(), tensors), strict=True)) if keywords else ()
    layouts = tuple(map(layout_of, tensors))
    if operator.namespace == "c10d":  # A process group cannot be hashed.
        return Call(operator, described, named, layouts), tensors
    key = operator, described, named, layouts, *map(type, arguments)  # 1 == 1.0 == True, but their results differ.
    if (call := _calls.get(key)) is None:
        call = _calls[key] = Call(operator, described, named, layouts)
    return call, tensors


def new_tensors(inputs, result):
    """Return the tensors of a result that are not among the inputs."""
    if isinstance(result, torch.Tensor):
        return [] if any(result is each for each in inputs) else [result]
    return [new for each in result for new in new_tensors(inputs, each)] if isinstance(result, list | tuple) else []


def _on_cpu(call, arguments, keywords):
    """The card has `index_copy` for FP8 and the CPU lacks it, so there it moves bytes."""
    if call.name not in ("index_copy", "index_copy_") or arguments[0].dtype is not torch.float8_e4m3fn:
        return call.operator._op(*arguments, **keywords)
    target, dimension, index, source = arguments
    if source.dtype is not target.dtype:
        raise RuntimeError(f"index_copy_(): self and source expected to have the same dtype, but got {source.dtype}")
    result = target if call.written else target.clone()
    result.view(torch.uint8).index_copy_(dimension, index, source.view(torch.uint8))
    return result


def _extract(values, tensors):
    described = []
    for value in values:
        if isinstance(value, torch.Tensor):
            described.append(Operand(len(tensors)))
            tensors.append(value)
        else:
            described.append(_extract(value, tensors) if isinstance(value, list | tuple) else value)
    return tuple(described)


def _fill(value, tensors, device):
    kind = type(value)
    if kind is Operand:
        return tensors[value.index]
    if kind is tuple:
        return [_fill(each, tensors, device) if type(each) in _FILLED else each for each in value]
    return device if kind is torch.device else value


def _indices(value):
    if type(value) is Operand:
        return [value.index]
    return [index for each in value for index in _indices(each)] if type(value) is tuple else []
