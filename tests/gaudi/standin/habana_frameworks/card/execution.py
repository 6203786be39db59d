"""What happens when torch hands the card an operator."""

from collections import Counter

import torch
from torch.utils._pytree import tree_map_only

from habana_frameworks.card import collectives, meter, operators, stream, transfers
from habana_frameworks.card.buffers import Buffer, keeps_values, zeros
from habana_frameworks.card.calls import describe, new_tensors
from habana_frameworks.card.specification import spec
from habana_frameworks.card.tensors import (
    CPU,
    DEVICE,
    attach,
    buffer_of,
    is_on_card,
    is_view,
    layout_of,
    new_tensor,
)

aten = torch.ops.aten
cpu_fallbacks = Counter()


def run(operator, *arguments, **keywords):
    call, tensors = describe(operator, arguments, keywords)
    if not all(map(is_on_card, tensors)):
        call, tensors = describe(operator, *_moved_to_card(call, tensors, arguments))
    if call.outs and _resize_outs(call, tensors):
        call, tensors = describe(operator, *call.bind(tensors, DEVICE))
    if not operators.runs_on_card(call):
        return _fall_back(call, tensors)

    buffers = list(map(buffer_of, tensors))
    is_computed = spec.backing == "cpu" or _is_worth_computing(call, buffers)
    if is_computed:
        inputs = [layout.view(buffer.values) for layout, buffer in zip(call.layouts, buffers, strict=True)]
        result, made = call.compute(inputs)
        outputs = tuple(map(layout_of, made))
        new = [Buffer(values.untyped_storage().nbytes(), values) for values in made]
    else:
        inputs, result = call.on_meta
        made, outputs = new_tensors(inputs, result), call.predicted
        new = list(map(_blank_buffer, outputs))
    buffers += new
    stream.submit(stream.Operation(call, outputs, [buffer.serial for buffer in buffers], is_computed), buffers)
    if call.needs_values:
        stream.synchronize(0 if made or call.written else call.layouts[0].dtype.itemsize)
    if call.is_collective:
        return collectives.finished(operator, arguments)
    on_card = dict(zip(map(id, [*inputs, *made]), [*tensors, *map(new_tensor, new, outputs)], strict=True))
    return _replaced(result, on_card)


def read_scalar(tensor):
    return transfers.download(tensor).item()


def to_copy(tensor, *, dtype=None, device=None, memory_format=None, **_):
    if not is_on_card(tensor):
        return transfers.upload(tensor, dtype, memory_format)
    if device is None or device.type == "hpu":
        return run(aten._to_copy.default, tensor, dtype=dtype, memory_format=memory_format)
    source = layout_of(tensor).on_meta() if device.type == "meta" else transfers.download(tensor)
    return aten._to_copy.default(source, dtype=dtype, device=device, memory_format=memory_format)


def copy(target, source, non_blocking=False):
    if not isinstance(source, torch.Tensor):
        source = torch.tensor(source, dtype=target.dtype, device=CPU)
    if not is_on_card(target):
        return target if target.is_meta else target.copy_(transfers.download(source))
    if is_on_card(source):
        return run(aten.copy_.default, target, source)
    if source.is_meta and spec.backing == "cpu":
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if stream.recording or is_view(target):
        return run(aten.copy_.default, target, transfers.upload(source, target.dtype))
    transfers.overwrite(target, source)
    return target


def resize(tensor, shape, memory_format=None):
    layout = layout_of(torch.empty(shape, dtype=tensor.dtype, device="meta"))
    if layout.buffer_bytes + tensor.storage_offset() * tensor.itemsize <= tensor.untyped_storage().nbytes():
        return tensor.as_strided_(layout.shape, layout.stride)
    grown = torch.empty(shape, dtype=tensor.dtype, device=DEVICE)
    if tensor.numel():
        grown.view(-1)[: tensor.numel()] = tensor.reshape(-1)
    return attach(tensor, buffer_of(grown), layout)


def _is_worth_computing(call, buffers):
    if call.is_collective:  # One rank stands for all.
        return False
    if call.needs_values and not call.written:
        return True
    has_inputs = all(buffer.values is not None for buffer in buffers)
    return has_inputs and all(keeps_values(layout.buffer_bytes, layout.dtype) for layout in call.predicted)


def _blank_buffer(layout):
    size = layout.buffer_bytes
    return Buffer(size, zeros(size) if keeps_values(size, layout.dtype) else None)


def _replaced(result, tensors):
    if isinstance(result, torch.Tensor):
        return tensors[id(result)]
    return type(result)(_replaced(each, tensors) for each in result) if isinstance(result, list | tuple) else result


def _moved_to_card(call, tensors, arguments):
    """Upload the host's tensors where the bridge does so silently, and fail where it fails.

    Lazy mode takes any input but one in a list. Eager mode takes only indices, and tensors without dimensions.
    """
    takes_indices = call.name in ("index", "index_put", "index_put_", "_index_put_impl_")
    indices = arguments[1] if takes_indices else []
    listed = [each for argument in arguments if isinstance(argument, list) for each in argument]
    if call.operator.namespace == "hpu":  # With runtime scale patching, Neural Compressor leaves scales on the host.
        listed = [each for each in listed if not isinstance(each, torch.Tensor) or each.dim()]
    for position, tensor in enumerate(tensors):
        if is_on_card(tensor) or any(tensor is index for index in indices):
            continue
        if position in call.written or any(tensor is each for each in listed) or (takes_indices and position == 0):
            raise RuntimeError(f"Got a non-HPU tensor, expecting an HPU tensor, in {call.operator}")
        if tensor.dim() and not spec.lazy:
            raise RuntimeError(
                "Expected all tensors to be on the HPU device, "
                f"but found at least one input[idx={position}] on {tensor.device}, in {call.operator}"
            )
    return call.bind([each if is_on_card(each) else transfers.upload(each) for each in tensors], DEVICE)


def _resize_outs(call, tensors):
    """Give each empty `out=` tensor the shape of its result, and say whether there was one."""
    empty = [index for index in call.outs if not tensors[index].numel()]
    for index in empty:
        resize(tensors[index], call.on_meta[0][index].shape)
    return bool(empty)


def _fall_back(call, tensors):
    if stream.recording:
        raise RuntimeError(f"cpu fallback is not supported during hpu graph capturing, in {call.operator}")
    cpu_fallbacks[call.name] += 1
    meter.add(cpu_fallbacks=Counter([call.name]))
    inputs = [transfers.download(tensor).clone() for tensor in tensors]
    result, _ = call.compute(inputs)
    for index in call.written:
        transfers.overwrite(
            resize(tensors[index], inputs[index].shape) if index in call.outs else tensors[index], inputs[index]
        )
    given = dict(zip(map(id, inputs), tensors, strict=True))
    return tree_map_only(
        torch.Tensor, lambda each: given[id(each)] if id(each) in given else transfers.upload(each), result
    )
