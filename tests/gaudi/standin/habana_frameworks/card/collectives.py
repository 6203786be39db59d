"""Runs a collective of the card on the CPU tensors that back it."""

import torch
from torch.distributed import ProcessGroup, Work

from habana_frameworks.card.tensors import CPU, DEVICE


def run_collective(operator, arguments, keywords):
    at = [each.name for each in operator._schema.arguments].index("process_group")
    arguments[at] = _on_cpu(ProcessGroup.unbox(arguments[at])).boxed()
    result = operator(*arguments, **keywords)
    Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


def finished(operator, arguments):
    """Return what the operator returns once its work is done."""
    work = torch._C._distributed_c10d.FakeWork().boxed()
    return (arguments[0], work) if len(operator._schema.returns) == 2 else work


def _on_cpu(group):
    """Return a group with the same back end, but for CPU tensors, which the card's own group refuses."""
    twin = ProcessGroup(group.rank(), group.size())
    twin._register_backend(CPU, ProcessGroup.BackendType.GLOO, group._get_backend(DEVICE))
    return twin
