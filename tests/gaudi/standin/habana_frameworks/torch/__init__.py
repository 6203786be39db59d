import functools

import torch
import torch._dynamo

from habana_frameworks import environment, note
from habana_frameworks.torch import hpu


def _on_cpu(value):
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("hpu") else value


def _redirected(function):
    @functools.wraps(function)
    def call(*arguments, **keywords):
        return function(*map(_on_cpu, arguments), **{name: _on_cpu(value) for name, value in keywords.items()})

    return call


def _move(module, *arguments, move=torch.nn.Module.to, **keywords):
    if "hpu" in arguments:
        note(
            "to", dtypes=sorted({str(p.dtype) for name, p in module.named_parameters() if name.endswith("proj.weight")})
        )
    return _redirected(move)(module, *arguments, **keywords)


@torch._dynamo.register_backend
def hpu_backend(graph, inputs, options=None):
    assert options == {"keep_input_mutations": True}
    hpu.compile_recipe([graph.code, [getattr(each, "shape", None) for each in inputs]])
    return graph.forward


if environment["PT_HPU_LAZY_MODE"] == "1":  # Neural Compressor needs it; dynamo would ask it for streams.
    torch.hpu = hpu
torch.nn.Module.to = _move
torch.Tensor.to = _redirected(torch.Tensor.to)
torch.arange = _redirected(torch.arange)
