"""HPU graphs, with the bridge's habits.

Python runs once for each signature. A later call replays the recorded operations on its own values, and returns the
very object that the first call returned, with whatever its caller has done to it since.
"""

import functools
import os
from collections import UserDict

import torch

from habana_frameworks import note
from habana_frameworks.card import meter, spec, stream
from habana_frameworks.card.recording import Recording
from habana_frameworks.card.tensors import buffer_of, is_on_card, is_view, layout_of


def _signature(value):
    """A tensor counts by its shape and by how it views its storage. Other objects count by their own hash."""
    if isinstance(value, torch.Tensor):
        is_plain = not is_on_card(value) or (value.is_contiguous() and not is_view(value))
        return (value.shape,) if is_plain else (value.shape, value.stride(), value.storage_offset())
    if isinstance(value, dict):
        return _signature(tuple(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    if isinstance(value, UserDict):
        return tuple((name, tuple(each)) for name, each in value.items())
    return hash(value)


def _tensors(value, *, in_objects=False):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    elif not isinstance(value, list | tuple):
        value = list(vars(value).values()) if in_objects and hasattr(value, "__dict__") else []
    return [tensor for each in value for tensor in _tensors(each, in_objects=in_objects)]


def _copy(targets, sources):
    for target, source in zip(targets, sources, strict=False):
        if target is not source:
            target.copy_(source)


class _CopyingGraph:
    """With the tensor cache, a replay copies its inputs into those of the first call."""

    def __init__(self, forward, arguments, keywords):
        self.recording = Recording(has_tensor_cache=True)
        self._inputs = arguments, keywords  # The containers in them stay the caller's, who may change them.
        with self.recording.capture():
            self.output = forward(*arguments, **keywords)
        self.recording.finish(outputs=[], replaceable=[])

    def replay(self, inputs):
        _copy(_tensors(self._inputs), _tensors(inputs))
        self.recording.replay({})


class _BindingGraph:
    """Without the tensor cache, a replay works on the caller's tensors. It still copies views, and unused inputs."""

    def __init__(self, forward, arguments, keywords):
        self.recording = Recording(has_tensor_cache=False)
        inputs = _tensors((arguments, keywords))
        if not all(map(is_on_card, inputs)):
            raise RuntimeError("Got a non-HPU tensor, expecting an HPU tensor")
        with self.recording.capture():
            self.output = forward(*arguments, **keywords)
        self._bound = {
            at: (buffer_of(tensor).serial, layout_of(tensor).dtype)
            for at, tensor in enumerate(inputs)
            if not is_view(tensor) and self.recording.uses(buffer_of(tensor))
        }
        self._copied = {at: tensor for at, tensor in enumerate(inputs) if at not in self._bound}
        self.recording.finish(
            outputs=[buffer_of(tensor) for tensor in _tensors(self.output, in_objects=True) if is_on_card(tensor)],
            replaceable=[buffer_of(inputs[at]) for at in self._bound],
        )

    def replay(self, inputs):
        tensors = _tensors(inputs)
        if any(tensors[at].dtype != dtype for at, (_, dtype) in self._bound.items()):
            raise RuntimeError("An input has another dtype than when the graph was captured.")
        _copy(self._copied.values(), [tensors[at] for at in self._copied])
        self.recording.replay({serial: buffer_of(tensors[at]) for at, (serial, _) in self._bound.items()})


def wrap_in_hpu_graph(module, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
    assert spec.lazy, "The bridge has this function only in lazy mode."
    note("wrap_in_hpu_graph")
    forward, graphs = module.forward, {}

    @functools.wraps(forward)
    def run(*arguments, bypass_hpu_graphs=False, warmup_mode=False, **keywords):
        if bypass_hpu_graphs:
            return forward(*arguments, **keywords)
        key = _signature((arguments, keywords))
        if graph := graphs.get(key):
            if warmup_mode:
                stream.mark_step()
            else:
                graph.replay((arguments, keywords))
            return graph.output
        if len(graphs) == max_graphs:
            return forward(*arguments, **keywords)
        variable = os.environ.get("PT_HPUGRAPH_DISABLE_TENSOR_CACHE")
        binds = disable_tensor_cache if variable is None else variable == "1"
        meter.add(captures=1)
        graphs[key] = (_BindingGraph if binds else _CopyingGraph)(forward, arguments, keywords)
        return graphs[key].output

    def clear_inputs():
        note("clear_inputs")
        for graph in graphs.values():
            graph.recording.clear_inputs()

    module.forward, module.clear_cache, module.clear_inputs = run, graphs.clear, clear_inputs
    return module
