"""Copies between the host and the card. They are not operations, so an HPU graph never repeats them."""

import torch

from habana_frameworks.card import meter, stream
from habana_frameworks.card.buffers import Buffer, keeps_values
from habana_frameworks.card.narrowing import narrow_upload
from habana_frameworks.card.tensors import CPU, META, buffer_of, layout_of, new_tensor


def upload(tensor, dtype=None, memory_format=None):
    layout = layout_of(torch.empty_like(tensor, dtype=dtype, device=META, memory_format=memory_format))
    size = layout.buffer_bytes
    values = None
    if keeps_values(size, layout.dtype):
        values = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=CPU)
        values = values.zero_() if tensor.is_meta else values.copy_(tensor)
        narrow_upload(values)
    meter.add(bytes_from_host=size)
    return new_tensor(Buffer(size, values), layout)


def download(tensor):
    """Wait for the card, and return a view of the tensor's values."""
    stream.synchronize(tensor.nbytes)
    return layout_of(tensor).view(buffer_of(tensor).values)


def overwrite(tensor, source):
    """Copy from the host into a tensor that is on the card already."""
    meter.add(bytes_from_host=tensor.nbytes)
    if (values := buffer_of(tensor).values) is not None and not source.is_meta:
        narrow_upload(layout_of(tensor).view(values).copy_(source))
