"""The back end for NVIDIA cards. A step is one upload and one graph, and nothing in it makes the host wait."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmbatch_worker.engines.device_sampler.sampler import DeviceSampler
from warmbatch_worker.engines.planned.backend import AttentionParams, CacheShape
from warmbatch_worker.engines.planned.images.inputs import ImageBuffers
from warmbatch_worker.engines.planned.step import Span, Step
from warmbatch_worker.engines.planned.torch_backend.backend import TorchBackend
from warmbatch_worker.engines.planned.triton_backend.card import Card, TileSizes
from warmbatch_worker.engines.planned.triton_backend.inputs import StepInputs
from warmbatch_worker.engines.planned.triton_backend.kernels.attention import attend
from warmbatch_worker.engines.planned.triton_backend.kernels.cache import update_cache
from warmbatch_worker.engines.planned.triton_backend.layers import FusedLayers
from warmbatch_worker.engines.planned.triton_backend.sampler import TritonSampler
from warmbatch_worker.engines.transfers import upload
from warmbatch_worker.errors import WarmbatchError, first_line

log = logging.getLogger(__name__)

# Returns a function that replays what the given one does on the card.
Record = Callable[[Callable[[], None]], Callable[[], None]]

# The numbers of tokens that get a graph. A larger step would lose more to padding. It also keeps the card busy while
# the host launches its kernels, unless the model is small.
_GRAPH_TOKENS = (8, 16, *range(32, 256, 32), *range(256, 1024 + 1, 64))


class TritonBackend(TorchBackend):
    """It shares the KV cache's layout with `TorchBackend`, and runs that class's code if the kernels fail."""

    def __init__(
        self,
        model: Any,
        *,
        context: int,
        rows: int,
        tokens: int,
        card: Card,
        record: Record | None,
        ranks: int = 1,
        fp8_cache: bool = False,
    ) -> None:
        """`rows` and `tokens` are the most that a step may have. Without `record` there are no graphs."""
        self._layers = FusedLayers(model, CacheShape.of(model.config, ranks))
        super().__init__(model, context, ranks, fp8_cache)
        like = self._activations
        self._card = card
        self._record = record
        self._sizes = TileSizes.on(card, self._shape, like.dtype, fp8_cache)
        self._inputs = StepInputs(
            tokens=tokens,
            rows=rows,
            context=context,
            tile_tokens=self._sizes.wide_tokens,
            device=like.device,
            groups=self.groups.count,
        )
        self._graph_tokens = sorted({min(size, tokens) for size in _GRAPH_TOKENS})
        self._all_hidden = like.new_zeros(tokens, model.config.hidden_size)
        self._sampled = like.new_zeros(rows, dtype=torch.int32)
        self._images = ImageBuffers.for_model(model.config, tokens, like)
        self.sampler = TritonSampler()
        self.runs_ahead = True
        self._try_kernels()

    def allocate(self, block_count: int) -> None:
        self._graphs: dict[int, Callable[[], None]] = {}  # They would go on using the old cache.
        super().allocate(block_count)

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Record the graphs, largest first, so that the others fit into its memory."""
        if self._record is None:
            return
        self._inputs.clear()
        try:
            self._graphs = {size: self._record(partial(self._run, size)) for size in reversed(self._graph_tokens)}
        except RuntimeError as error:  # Some library's layer may wait for the card, which a graph cannot.
            self._record = None
            log.warning(f"CUDA graphs cannot be recorded ({first_line(error)}), so the worker goes on without them.")

    def fall_back(self) -> str | None:
        if self._graphs:
            self._graphs = {}
            self._record = None
            return "without CUDA graphs"
        if self._layers.is_on:
            self._use_torch()
            return "with torch's operations in place of the Triton kernels, which is several times slower"
        return None

    @torch.inference_mode()
    def forward(self, step: Step) -> None:
        if not self._layers.is_on:
            super().forward(step)
            return
        self._inputs.upload(step)
        tokens = len(step.tokens)
        if self._images:
            self._images.write(step)
        if any(span.images and span.images.whole_runs for span in step.spans):  # The attention kernel is causal.
            self._all_hidden[:tokens] = self._run_in_torch(step, self._tokens(tokens))
        elif self._graphs and tokens <= self._graph_tokens[-1]:
            self._graphs[self._graph_tokens[bisect_left(self._graph_tokens, tokens)]]()
        else:
            self._run(tokens)

    @torch.inference_mode()
    def logits(self, outputs: list[int]) -> Tensor:
        if not self._layers.is_on:
            return super().logits(outputs)
        places = self._inputs.parts.outputs
        if outputs == list(range(outputs[0], outputs[-1] + 1)):
            places = places[outputs[0] : outputs[-1] + 1]
        else:
            places = places.index_select(0, upload(np.array(outputs), places))
        return self._model.logits(self._all_hidden.index_select(0, places))

    def keep_sampled(self, ids: list[Tensor]) -> None:
        joined = torch.cat(ids)
        self._sampled[: len(joined)] = joined

    def _run(self, size: int) -> None:
        """Run the first `size` tokens of the inputs. All that varies from step to step is read from the inputs."""
        step = self._inputs.parts
        images = self._images.images.rows(torch.arange(size, device=step.tokens.device)) if self._images else None
        self._all_hidden[:size] = self._model.forward(
            self._tokens(size),
            step.positions[:size],
            step.adapters[:size],
            lambda layer: partial(self._attend, layer),
            images,
        )

    def _tokens(self, size: int) -> Tensor:
        given = self._inputs.parts.tokens[:size]
        # A negative token is the scheduler's placeholder for the one that was last sampled in the row `~token`.
        return torch.where(given < 0, self._sampled.index_select(0, (~given).clamp(min=0)), given)

    def _attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        place = self.groups.places[layer]
        cache = self._cache.layers[place.tensor]
        step = self._inputs.by_group[place.group]
        window = self.groups.windows[layer]
        update_cache(cache, _with_contiguous_heads(key), _with_contiguous_heads(value), step, self._card)
        return attend(_with_contiguous_heads(query), cache, step, params, window, self._sizes, self._card)

    def _try_kernels(self) -> None:
        """Compile the kernels by running one token. Triton can fail in many ways, such as for want of a C compiler."""
        self.allocate(1)
        try:
            self.profile_run(Step(tokens=[0], spans=[Span(0, 1, [0])], outputs=[0]))
        except (WarmbatchError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            self._use_torch()
            log.warning(
                f"The Triton kernels do not run here ({type(error).__name__}: {first_line(error)}), so the worker "
                "uses torch's operations, which is several times slower."
            )
        self.allocate(0)

    def _use_torch(self) -> None:
        self._layers.is_on = self.runs_ahead = False
        self._record = None
        self.sampler = DeviceSampler()


def _with_contiguous_heads(states: Tensor) -> Tensor:
    """Return `[tokens, heads, size]` whose last dimension is contiguous, as the kernels expect."""
    return states if states.stride(2) == 1 else states.contiguous()
