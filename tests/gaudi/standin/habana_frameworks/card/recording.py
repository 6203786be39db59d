"""The operations of one HPU graph, which can run again without the Python that issued them."""

import weakref
from contextlib import contextmanager

import torch

from habana_frameworks.card import meter, stream
from habana_frameworks.card.buffers import keeps_values, memory, zeros


class Recording:
    """It holds every buffer from outside that it uses. With the tensor cache, it also holds what each step leaves."""

    def __init__(self, has_tensor_cache):
        self._has_tensor_cache = has_tensor_cache
        self._operations = []
        self._made = set()
        self._made_in_step = weakref.WeakValueDictionary()
        self._held = {}
        self._changed = {}  # The buffers that a step took as inputs and changed in place.
        self._last_uses = []
        self._working_bytes = 0

    @contextmanager
    def capture(self):
        if stream.recording:
            raise RuntimeError("GRAPH:: graph Capture already in progress")
        stream.mark_step()
        stream.recording = self
        try:
            yield
            stream.mark_step()
            self.end_step()
        finally:
            stream.recording = None

    def add(self, operation, buffers):
        self._operations.append(operation)
        input_count = len(operation.call.layouts)
        for index, buffer in enumerate(buffers[:input_count]):
            if buffer.serial not in self._made:
                self._held[buffer.serial] = buffer
            if index in operation.call.written and buffer.serial not in self._made_in_step:
                self._changed[buffer.serial] = buffer
        for buffer in buffers[input_count:]:
            self._made.add(buffer.serial)
            self._made_in_step[buffer.serial] = buffer

    def end_step(self):
        if self._has_tensor_cache:
            self._held.update(self._made_in_step)
        self._made_in_step.clear()

    def uses(self, buffer):
        return buffer.serial in self._held

    def finish(self, outputs, replaceable):
        """Hold the buffers of the outputs, and let go of the inputs that each replay will be given anew."""
        for buffer in replaceable:
            self._held.pop(buffer.serial, None)
        for buffer in outputs:
            self._held[buffer.serial] = buffer
            self._changed.pop(buffer.serial, None)
        self._plan_memory()

    def clear_inputs(self):
        """Free the buffers that it changes in place and does not return, whoever else still needs them."""
        if not self._has_tensor_cache:
            for serial, buffer in self._changed.items():
                if serial not in self._made:
                    buffer.clear()
            self._changed.clear()

    def replay(self, replacements):
        """Run it again. `replacements` has the buffer to use for each replaceable input's serial number."""
        if stream.recording:
            raise RuntimeError("GRAPH:: Capture in progress")
        stream.mark_step()
        buffers = self._held | replacements
        if any(buffer.is_cleared for buffer in buffers.values()):
            raise RuntimeError("Neither storage attached to input tensor, not its view.")
        memory.reach(self._working_bytes)
        values = {serial: buffer.values for serial, buffer in buffers.items()}
        with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
            for operation, last_uses in zip(self._operations, self._last_uses, strict=True):
                _repeat(operation, values)
                for serial in last_uses:
                    del values[serial]
        for serial, buffer in self._held.items():
            buffer.values = values[serial]
        if meter.active:
            self._count({serial: buffer.serial for serial, buffer in replacements.items()})

    def _count(self, serials):
        for call, outputs, recorded, _ in self._operations:
            if not call.is_allocation:
                meter.add_operation(call, outputs, [serials.get(serial, serial) for serial in recorded])

    def _plan_memory(self):
        """Find when each temporary buffer is last used, and the most bytes that they take at once."""
        last = {serial: at for at, operation in enumerate(self._operations) for serial in operation.serials}
        self._last_uses = [[] for _ in self._operations]
        for serial in self._made - self._held.keys():
            self._last_uses[last[serial]].append(serial)
        sizes, live = {}, 0
        for (call, outputs, serials, _), last_uses in zip(self._operations, self._last_uses, strict=True):
            for serial, layout in zip(serials[len(call.layouts) :], outputs, strict=True):
                sizes[serial] = 0 if serial in self._held or serial in self._changed else layout.buffer_bytes
                live += sizes[serial]
            self._working_bytes = max(self._working_bytes, live)
            live -= sum(sizes[serial] for serial in last_uses)


def _repeat(operation, values):
    call, outputs, serials, is_computed = operation
    if is_computed:
        inputs = [layout.view(values[serial]) for layout, serial in zip(call.layouts, serials, strict=False)]
        _, made = call.compute(inputs)
    else:
        made = [zeros(each.buffer_bytes) if keeps_values(each.buffer_bytes, each.dtype) else None for each in outputs]
    values.update(zip(serials[len(call.layouts) :], made, strict=True))
