import torch

from habana_frameworks import note
from habana_frameworks.torch import hpu

torch._register_device_module("hpu", hpu)

from habana_frameworks.torch import core, hpex  # noqa: E402, F401
from habana_frameworks.torch.dynamo import compile_backend  # noqa: E402, F401


def _move(module, *arguments, move=torch.nn.Module.to, **keywords):
    if "hpu" in arguments and any(each.device.type != "hpu" for each in module.parameters()):
        note(
            "to", dtypes=sorted({str(p.dtype) for name, p in module.named_parameters() if name.endswith("proj.weight")})
        )
    return move(module, *arguments, **keywords)


torch.nn.Module.to = _move
