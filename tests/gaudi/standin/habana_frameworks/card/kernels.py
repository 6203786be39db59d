"""Defines the bridge's own operators, `torch.ops.hpu`."""

import torch

from habana_frameworks.card.costs import FLOPS

_library = torch.library.Library("hpu", "FRAGMENT")


def kernel(schema, flops=None, meta=None):
    """Define an operator by the decorated function, which computes it on CPU tensors and returns new tensors.

    It counts as one operation, which reads its inputs and writes its outputs. `flops` takes the result and the
    positional arguments. `meta` gives the result's shape, if the function cannot run on meta tensors.
    """

    def define(function):
        _library.define(schema)
        name = schema.partition("(")[0]  # With its overload.
        _library.impl(name, function, "CPU")
        _library.impl(name, meta or function, "Meta")
        if flops:
            FLOPS[name.partition(".")[0]] = flops
        return function

    return define
