"""Copies a model's modules without its weights, so that what is done to the model later does not reach the copy."""

import copy
from collections import OrderedDict
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from transformers import PretrainedConfig


def copy_modules(model: nn.Module) -> Any:
    """Return a model with modules, hooks and a configuration of its own, which shares the given one's tensors.

    `copy.deepcopy` would fail on a process group, and would duplicate any tensor that a library has not registered.
    """
    return _copied(model, {})


def _copied(value: Any, done: dict[int, Any]) -> Any:
    if id(value) in done:
        return done[id(value)]
    if isinstance(value, nn.Module | PretrainedConfig):
        twin = done[id(value)] = object.__new__(type(value))
        vars(twin).update(_copied(vars(value), done))
        return twin
    if isinstance(value, nn.Parameter) and value.is_cpu:  # The CPU's back end gives some parameters another type.
        return done.setdefault(id(value), copy.copy(value))
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _copied(each, done)) for key, each in value.items())
    if type(value) is list:
        return [_copied(each, done) for each in value]
    # Neural Compressor and Accelerate replace a module's `forward` with one of these, bound to that module.
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _copied(value.__self__, done))
    if isinstance(value, partial):
        return partial(value.func, *_copied(list(value.args), done), **value.keywords)
    return value
