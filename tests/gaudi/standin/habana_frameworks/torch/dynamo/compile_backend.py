"""`hpu_backend`, which goes through AOTAutograd as the real one does, and then runs the graph's operations in order."""

import functools
import operator
from collections import Counter

import torch
from torch._dynamo.backends.common import aot_autograd

from habana_frameworks import card
from habana_frameworks.card import meter, operators, recipes

aten = torch.ops.aten

_DEFAULTS = {
    "keep_input_mutations": True,
    "force_static_compile": False,
    "use_eager_fallback": True,
    "use_inplace_index_copy": True,
}
_OPTIONS_WITHOUT_EFFECT = {
    "decomposition_mode",
    "discard_frozen_params",
    "enable_allreduce_graph_split",
    "enable_sfg",
    "inference",
    "reassign_copy_",
    "reassign_full_copy",
    "reinplace_add",
    "remove_unnecessary_clones",
    "use_boxed_input",
    "use_compiled_recipes",
    "use_cpp_partitioner",
    "use_graph_freezing",
    "use_inplace_allreduce",
}
# The bridge cuts a graph at these, and runs them one by one between its recipes.
_EAGER = {"_unique2", "bincount", "index", "index_add", "nonzero"}
_EAGER_IF_DYNAMIC = {"fp8_sdpa_recomp_fwd", "index_put", "sdpa_fwd", "sdpa_recomp_fwd"}


@card.kernel("matmul(Tensor left, Tensor right) -> Tensor")
def _matmul(left, right):
    return (left @ right).contiguous()


@torch._dynamo.register_backend
def hpu_backend(module, inputs, options=None):
    settings = _DEFAULTS | (options or {})
    if unknown := settings.keys() - _DEFAULTS.keys() - _OPTIONS_WITHOUT_EFFECT:
        raise AttributeError(f"compile_backend.config.{min(unknown)} does not exist")
    _keep_products_whole(module)
    return aot_autograd(
        fw_compiler=functools.partial(_compile, settings=settings),
        keep_inference_input_mutations=settings["keep_input_mutations"],
    )(module, inputs)


def _keep_products_whole(module):
    """The card's matrix product broadcasts its operands, which torch would copy while it splits `matmul`."""
    for node in module.graph.nodes:
        if node.target in (torch.matmul, operator.matmul, "matmul") and not node.kwargs:
            result = node.meta["example_value"]
            if result.device.type == "hpu" and not result.requires_grad:
                node.op, node.target = "call_function", torch.ops.hpu.matmul.default
    module.recompile()


def _compile(module, inputs, settings):
    is_dynamic = not settings["force_static_compile"] and any(isinstance(each, torch.SymInt) for each in inputs)
    eager = [node for node in module.graph.nodes if _runs_eagerly(node, is_dynamic)]
    names = Counter(map(_name, eager))
    assert settings["use_eager_fallback"] or not eager, f"Eager fallback in nodes: {sorted(names)}"
    if settings["use_inplace_index_copy"]:
        _write_in_place(module, eager)
    copies = len(module.graph.find_nodes(op="call_function", target=aten.copy_.default))
    on_card = [_name(node) for node in module.graph.nodes if _is_on_card(node)]

    def run(arguments):
        if on_card:  # A graph with symbolic shapes still needs a recipe for each of their values.
            recipes.need((module.code, *map(_describe, arguments)), on_card)
        meter.add(copied_inputs=copies, eager_fallbacks=names)
        return module.forward(*arguments)

    run._boxed_call = True
    return run


def _describe(argument):
    return (argument.shape, argument.dtype) if isinstance(argument, torch.Tensor) else argument


def _name(node):
    return node.target._schema.name.partition("::")[2]


def _is_on_card(node):
    results = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return is_operator and any(isinstance(each, torch.Tensor) and each.device.type == "hpu" for each in results)


def _runs_eagerly(node, is_dynamic):
    if not _is_on_card(node):
        return False
    name = _name(node)
    if name == "index_put" and None in node.args[1]:
        return True
    if name in _EAGER or (is_dynamic and name in _EAGER_IF_DYNAMIC):
        return True
    has_kernel = node.target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)
    is_listed = node.target.namespace == "hpu" or operators.plain_name(name) in operators.ON_CARD
    return has_kernel and not is_listed and not node.target.is_view


def _write_in_place(module, eager):
    """Undo AOTAutograd's copy of an input that `index_copy_` changes, in the one case in which the bridge does.

    Nothing else may use the input, not even a view or a second write. The result may not leave the graph, nor go to
    an operation that runs eagerly.
    """
    for node in module.graph.find_nodes(op="call_function", target=aten.index_copy.default):
        target = node.args[0]
        others = [user for user in target.users if user is not node]
        is_only_copied_back = len(others) == 1 and others[0].target is aten.copy_.default
        leaves = any(user.op == "output" or user in eager for user in node.users)
        if target.op == "placeholder" and is_only_copied_back and not leaves:
            node.target = aten.index_copy_.default
            others[0].replace_all_uses_with(node)
            module.graph.erase_node(others[0])
    module.recompile()
