"""Which positions each layer attends to, and how the layers are grouped in the KV cache because of that."""

import inspect
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

_MAX_PADDING = 0.04  # The share of the cache that may belong to no layer. Fewer groups are less work for the host.

Positions = TypeVar("Positions", bound=Any)  # An integer, an array or a tensor.


class Window(NamedTuple):
    """The latest positions that a token sees, itself included. A size of 0 stands for all of them."""

    size: int = 0
    is_chunked: bool = False  # It does not slide, but starts afresh at each multiple of its size.

    def oldest_seen(self, positions: Positions) -> Positions:
        """Return the first position that each token sees. It is negative until a sliding window has filled."""
        oldest: Positions = positions * 0
        if self.is_chunked:
            oldest = positions - positions % self.size
        elif self.size:
            oldest = positions - (self.size - 1)
        return oldest


def layer_windows(config: Any, context: int) -> tuple[Window, ...]:
    """Return each layer's window, as transformers' masks have it. One that covers the context counts as none."""
    sizes = {
        "sliding_attention": _declared(config, "sliding_window"),
        "chunked_attention": _declared(config, "attention_chunk_size"),
    }
    kinds = _declared(config, "layer_types") or ["sliding_attention"] * config.num_hidden_layers
    return tuple(
        Window(size, is_chunked=kind == "chunked_attention")
        if 0 < (size := sizes.get(kind) or 0) < context
        else Window()
        for kind in kinds[: config.num_hidden_layers]
    )


def _declared(config: Any, name: str) -> Any:
    """Return a setting only if the model's type has it. A `config.json` may have leftovers of another type."""
    return getattr(config, name, None) if name in inspect.signature(type(config).__init__).parameters else None


class Place(NamedTuple):
    group: int
    tensor: int


@dataclass(frozen=True)
class LayerGroups:
    """Divides the layers into groups of one size, so that no group has layers both with and without a window.

    A block of tokens takes one *page* for each group, and any page can serve any group. So a page that has left a
    window is free for all layers. The cache has one tensor for each layer of a group.
    """

    windows: tuple[Window, ...]  # By layer.
    places: tuple[Place, ...]  # By layer.
    size: int
    count: int
    full_count: int  # The groups without a window. They come first.

    @classmethod
    def of(cls, windows: tuple[Window, ...]) -> "LayerGroups":
        full = [layer for layer, window in enumerate(windows) if not window.size]
        windowed = [layer for layer, window in enumerate(windows) if window.size]

        def groups_of(size: int) -> int:
            return math.ceil(len(full) / size) + math.ceil(len(windowed) / size)

        sizes = range(len(windows), 0, -1)
        size = next(size for size in sizes if groups_of(size) * size <= len(windows) * (1 + _MAX_PADDING))
        full_count = math.ceil(len(full) / size)
        numbers = dict(zip(full, range(len(full)), strict=True))
        numbers |= {layer: number for number, layer in enumerate(windowed, full_count * size)}
        places = tuple(Place(*divmod(numbers[layer], size)) for layer in range(len(windows)))
        return cls(windows=windows, places=places, size=size, count=groups_of(size), full_count=full_count)

    @property
    def layers(self) -> int:
        """How many layers a block has room for."""
        return self.size * self.count

    @property
    def has_windows(self) -> bool:
        return self.full_count < self.count

    def oldest_seen(self, position: int) -> int:
        """Return the first position that a token sees in any layer with a window."""
        return max(0, min(window.oldest_seen(position) for window in self._distinct_windows))

    @cached_property
    def _distinct_windows(self) -> set[Window]:
        return {window for window in self.windows if window.size}
