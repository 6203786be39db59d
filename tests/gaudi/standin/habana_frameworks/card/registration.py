"""Makes "hpu" a device that torch can use. Torch knows the name, and leaves the rest to the bridge."""

import ctypes
import functools
from pathlib import Path

import torch
import torch._dynamo

from habana_frameworks.card import execution, operators
from habana_frameworks.card.tensors import is_on_card

aten = torch.ops.aten
_DeviceType = torch._C._autograd.DeviceType
_Key = torch._C.DispatchKey

# A registration lasts as long as its library.
_aten = torch.library.Library("aten", "IMPL")
_every_namespace = torch.library.Library("_", "IMPL")

_OWN_KERNELS = {
    "aten::_fused_sdp_choice": lambda *_, **__: int(torch.nn.attention.SDPBackend.MATH),
    "aten::_local_scalar_dense": execution.read_scalar,
    "aten::_to_copy": execution.to_copy,
    "aten::copy_": execution.copy,
    "aten::resize_": execution.resize,
}
# The CPU's kernels for these touch no values, and torch builds every other view from them.
_VIEWS = [
    aten._reshape_alias.default,
    aten.as_strided.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
    aten.unfold.default,
    aten.view.default,
]


class _Guard(torch._C._acc.DeviceGuard):
    def type_(self):
        return _DeviceType.HPU


_guard = _Guard()


def register_device():
    _register_guard()
    run = _as_kernel(execution.run)
    _every_namespace.fallback(run, "HPU")
    for name, kernel in _OWN_KERNELS.items():
        _aten.impl(name, _as_kernel(kernel), "HPU")
    for view in _VIEWS:
        _aten.impl(view, functools.partial(view._op_dk, _Key.CPU), "HPU")
    # Torch would split these into other operators before it tried the fallback, but the bridge has kernels for them.
    for operator in _composite_operators():
        _aten.impl(operator, functools.partial(run, operator), "HPU")
    _aten.impl("copy_", _copy_with_meta, "Meta")
    torch.Tensor.__deepcopy__ = functools.partialmethod(_deep_copy, torch.Tensor.__deepcopy__)


def _register_guard():
    """Python can register a guard only for torch's spare device type, so this moves it from there in torch's table."""
    torch._C._acc.register_python_privateuseone_device_guard(_guard)
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    spare = int(_DeviceType.PrivateUse1)
    guards = (ctypes.c_void_p * (spare + 1)).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[int(_DeviceType.HPU)], guards[spare] = guards[spare], None


def _as_kernel(function):
    """Hide the function's work on CPU tensors from autograd and dynamo, as a kernel's own code is hidden."""

    def kernel(*arguments, **keywords):
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C.DisableTorchFunction():
            return function(*arguments, **keywords)

    return torch.compiler.disable(kernel)


def _composite_operators():
    names = {"aten::linear", "aten::matmul"}
    for key in ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"):
        names.update(torch._C._dispatch_get_registrations_for_dispatch_key(key))
    for qualified in sorted(names - _OWN_KERNELS.keys()):
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace == "aten" and operators.plain_name(name) in operators.ON_CARD:
            yield getattr(getattr(aten, name), overload or "default")


def _copy_with_meta(target, source, non_blocking=False):
    """Torch asks "meta" first if either tensor is on it."""
    if is_on_card(target):
        return execution.copy(target, source)
    return aten.copy_.default._op_dk(_Key.CompositeExplicitAutograd, target, source, non_blocking)


def _deep_copy(tensor, original, memo):
    """Torch copies a tensor's storage, for which it would need an allocator."""
    if type(tensor) is torch.Tensor and is_on_card(tensor):
        return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))
    return original(tensor, memo)
