"""HPU graphs, with the bridge's aliasing.

On a card, Python runs once for each signature. A later call copies its tensors into the first call's, replays the
recorded operations into the first call's results, and returns the very object that the first call returned, with
whatever its caller has done to it since. Here a replay runs `forward` again, but on and into those same tensors.
"""

import functools
import hashlib
import os
from pathlib import Path

import torch

from habana_frameworks import environment, note
from habana_frameworks.torch.hpu import metrics


def compile_recipe(graph):
    """A graph whose recipe is on disk is not compiled again."""
    recipe = Path(
        environment["PT_HPU_RECIPE_CACHE_CONFIG"].split(",")[0], hashlib.sha1(repr(graph).encode()).hexdigest()
    )
    is_new = not recipe.with_suffix(".metadata").exists()
    note("graph", compiled=is_new)
    metrics.compilations.total += is_new
    if is_new:
        recipe.with_suffix(".recipe").write_text("A recipe.")
        recipe.with_suffix(".metadata").write_text("Its metadata.")


def _signature(value, describe_object):
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), str(value.dtype)
    if isinstance(value, dict):
        return tuple((name, _signature(each, describe_object)) for name, each in value.items())
    if isinstance(value, list | tuple):
        return tuple(_signature(each, describe_object) for each in value)
    return value if isinstance(value, int | float | str | None) else describe_object(value)


def _tensors(value):
    """The bridge looks only into dicts, lists and tuples."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        return _tensors(list(value.values()))
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return []


def _with_tensors(value, tensors):
    """Return new containers like those of `value`, with the next of `tensors` in place of each tensor."""
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if isinstance(value, dict):
        return type(value)(**{name: _with_tensors(each, tensors) for name, each in value.items()})
    if isinstance(value, list | tuple):
        items = [_with_tensors(each, tensors) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _copy(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        if target is not source:
            target.data.copy_(source)


class _Graph:
    def __init__(self, forward, inputs, keeps_inputs):
        self._forward, self._keeps_inputs = forward, keeps_inputs
        self._inputs = inputs  # Its containers stay the caller's, who may change them.
        self._recorded_inputs = _tensors(inputs)
        self.output = forward(*inputs[0], **inputs[1])
        self._recorded_outputs = _tensors(self.output)

    def replay(self, inputs):
        if self._keeps_inputs:
            _copy(_tensors(self._inputs), _tensors(inputs))
            inputs = _with_tensors(inputs, iter(self._recorded_inputs))
        else:  # Without its tensor cache, a graph works on the caller's tensors.
            inputs = _with_tensors(inputs, iter(_tensors(inputs)))
        results = _tensors(self._forward(*inputs[0], **inputs[1]))
        _copy(self._recorded_outputs, results)
        return self.output


def wrap_in_hpu_graph(module, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
    assert environment["PT_HPU_LAZY_MODE"] == "1", "The bridge has this function only in lazy mode."
    note("wrap_in_hpu_graph")
    forward, graphs, bypassed = module.forward, {}, set()

    @functools.wraps(forward)
    def replay(*arguments, bypass_hpu_graphs=False, **keywords):
        inputs = arguments, keywords
        recipe = _signature(inputs, lambda value: type(value).__name__)
        if bypass_hpu_graphs:  # Lazy mode compiles it all the same.
            if recipe not in bypassed:
                bypassed.add(recipe)
                compile_recipe(recipe)
            return forward(*arguments, **keywords)
        if graph := graphs.get(key := _signature(inputs, id)):
            return graph.replay(inputs)
        compile_recipe(recipe)
        variable = os.environ.get("PT_HPUGRAPH_DISABLE_TENSOR_CACHE")
        keeps_inputs = not disable_tensor_cache if variable is None else variable != "1"
        graphs[key] = _Graph(forward, inputs, keeps_inputs)
        return graphs[key].output

    module.forward, module.clear_cache = replay, graphs.clear
    module.clear_inputs = lambda: note("clear_inputs")
    return module
