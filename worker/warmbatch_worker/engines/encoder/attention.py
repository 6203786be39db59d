"""Attention over texts that are laid end to end, with one call for each group of texts of one length."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor, nn

from warmbatch_worker.architectures.encoder_support import Visibility
from warmbatch_worker.engines.encoder.packs import TextGroup

_MASKED = -1e30
_WINDOW_QUERIES = 256  # Under a sliding window, so many queries at a time meet the keys that any of them reaches.


class PackAttention:
    """The attention of one pack, which all layers share."""

    def __init__(
        self,
        groups: tuple[TextGroup, ...],
        lengths: Tensor | None,
        bias: Tensor | None,
        scale: float | None,
        like: Tensor,
    ) -> None:
        """`lengths` is `[texts, 1]` for a padded pack, which has one group. `bias` is added to the scores."""
        self._groups = groups
        self._lengths = lengths
        self._bias = bias
        self._scale = scale
        self._like = like
        self._masks: dict[tuple[Visibility, range, range], Tensor | None] = {}

    @cached_property
    def positions(self) -> Tensor:
        """Each token's position in its text."""
        device = self._like.device
        return torch.cat([torch.arange(length, device=device).repeat(rows) for rows, length in self._groups])

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility) -> Tensor:
        """Take `[tokens, heads, width]`, and return `[tokens, heads * width]`. Keys and values may have fewer heads."""
        if (sharers := query.shape[1] // key.shape[1]) > 1:
            key, value = (each[:, :, None].expand(-1, -1, sharers, -1).flatten(1, 2) for each in (key, value))
        outs = []
        for (tokens, _), group in zip(places(self._groups), self._groups, strict=True):
            by_head = (each[tokens].view(*group, *each.shape[1:]).transpose(1, 2) for each in (query, key, value))
            out = self._of_group(*by_head, visibility=visibility)
            outs.append(out.transpose(1, 2).reshape(group.rows * group.length, -1))
        return torch.cat(outs) if len(outs) > 1 else outs[0]

    def _of_group(self, query: Tensor, key: Tensor, value: Tensor, *, visibility: Visibility) -> Tensor:
        attend = nn.functional.scaled_dot_product_attention
        length = query.shape[2]
        reach = visibility.reach
        if reach is None or reach >= length - 1:
            if visibility.is_causal:  # Padding comes last, so no token of a text sees any.
                return attend(query, key, value, is_causal=True, scale=self._scale)
            return attend(query, key, value, self._mask(Visibility(), range(length), range(length)), scale=self._scale)
        outs = []
        for start in range(0, length, _WINDOW_QUERIES):
            queries = range(start, min(length, start + _WINDOW_QUERIES))
            keys = range(max(0, start - reach), min(length, queries.stop + (0 if visibility.is_causal else reach)))
            near_key, near_value = (each[:, :, keys.start : keys.stop] for each in (key, value))
            mask = self._mask(visibility, queries, keys)
            outs.append(attend(query[:, :, start : queries.stop], near_key, near_value, mask, scale=self._scale))
        return torch.cat(outs, 2)

    def _mask(self, visibility: Visibility, queries: range, keys: range) -> Tensor | None:
        """Return what is added to the scores of the queries and keys at these positions."""
        if (visibility, queries, keys) not in self._masks:
            mask = None
            if self._bias is not None:
                mask = self._bias[..., queries.start : queries.stop, keys.start : keys.stop].to(self._like.dtype)
            if (hidden := self._hidden(visibility, queries, keys)) is not None:
                lowest = max(_MASKED, torch.finfo(self._like.dtype).min)
                penalty = self._like.new_zeros(hidden.shape).masked_fill(hidden, lowest)
                mask = penalty if mask is None else penalty + mask
            self._masks[visibility, queries, keys] = mask
        return self._masks[visibility, queries, keys]

    def _hidden(self, visibility: Visibility, queries: range, keys: range) -> Tensor | None:
        """Return where a key is padding or out of a query's window, or None if no key is."""
        if self._lengths is None and visibility.reach is None:
            return None
        key_positions = torch.arange(keys.start, keys.stop, device=self._like.device)
        is_padding = None if self._lengths is None else (key_positions >= self._lengths)[:, None, None]
        if visibility.reach is None:
            return is_padding
        distances = torch.arange(queries.start, queries.stop, device=self._like.device)[:, None] - key_positions
        is_far = (distances > visibility.reach) | (distances < (0 if visibility.is_causal else -visibility.reach))
        # A token of padding sees itself, since a query that sees nothing could give NaN.
        return is_far if is_padding is None else is_far | (is_padding & (distances != 0))


def places(groups: tuple[TextGroup, ...]) -> Iterator[tuple[slice, slice]]:
    """Yield the slice of each group's tokens, and that of its rows."""
    token = row = 0
    for rows, length in groups:
        yield slice(token, token + rows * length), slice(row, row + rows)
        token += rows * length
        row += rows
