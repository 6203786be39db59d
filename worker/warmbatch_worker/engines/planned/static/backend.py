"""A back end that pads everything to a bucket. The host waits for the device only to get a step's tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmbatch_worker.architectures.table import planned_support
from warmbatch_worker.engines.device_sampler.sampler import DeviceSampler
from warmbatch_worker.engines.planned.backend import LOGIT_ROWS, STATIC_BLOCK_SIZE, CacheShape, DeviceBackend
from warmbatch_worker.engines.planned.hf_model import Forward, HfModel, activations_of
from warmbatch_worker.engines.planned.images.inputs import ImageBuffers
from warmbatch_worker.engines.planned.layout import Integers, PendingCopies, StepLayout
from warmbatch_worker.engines.planned.static.buckets import BucketLimits, Buckets, PassShape, at_least, ladder
from warmbatch_worker.engines.planned.static.cache import StaticCache
from warmbatch_worker.engines.planned.static.defragmenter import Defragmenter
from warmbatch_worker.engines.planned.static.kernels import Fp8Kernels, FusedKernels
from warmbatch_worker.engines.planned.static.layers import LayerRunner
from warmbatch_worker.engines.planned.static.passes import PassModule, pack, packed_size
from warmbatch_worker.engines.planned.static.plan import StepPlan
from warmbatch_worker.engines.planned.step import Step
from warmbatch_worker.engines.planned.windows import layer_windows
from warmbatch_worker.engines.transfers import upload

# How many slots one copy may move. Each size holds whole pairs of blocks, which trade places.
_COPIED_SLOTS = [blocks * STATIC_BLOCK_SIZE for blocks in (2, 4, 8, 16, 32)]
_MASK_BYTES = 16  # The working memory for one entry of an attention mask.
_SCORE_COPIES = 3  # How many tensors of scores exist at once, without a fused kernel.


@dataclass(frozen=True)
class GraphSupport:
    """How a device runs static shapes. The defaults run every pass eagerly, in plain torch operations."""

    record: Callable[[torch.nn.Module], Callable[..., object]] = lambda module: module
    warm_up_runs: int = 1
    boundary: Callable[[], object] = lambda: None  # Ends a lazy graph, so that it does not take in what varies.
    compile_layer: Callable[[Forward], Forward] = lambda forward: forward
    fused: FusedKernels | None = None
    fp8: Fp8Kernels = field(default_factory=Fp8Kernels)


class StaticBackend(DeviceBackend):
    block_size = STATIC_BLOCK_SIZE

    def __init__(
        self,
        model: Any,
        context: int,
        rows: int,
        tokens: int,
        graphs: GraphSupport,
        ranks: int = 1,
        fp8_cache: bool = False,
    ) -> None:
        """`rows` and `tokens` are the most that a step may have."""
        self._activations = activations_of(model)
        self._graphs = graphs
        self._shape = CacheShape.of(model.config, ranks)
        self._windows = layer_windows(model.config, context)
        self._ranges = getattr(model, "attention_ranges", None)  # From a calibration, which makes the cache FP8.
        self._fp8 = graphs.fp8 if fp8_cache or self._ranges is not None else None
        layers = LayerRunner(model, graphs.fused, graphs.compile_layer, graphs.boundary)
        self._model = HfModel(model, context, self._activations, layers.forward_of)
        self._has_scores = graphs.fused is None or planned_support(model.config).caps_attention_scores
        self._max_tokens = tokens
        self._max_rows = rows
        self._row_blocks = math.ceil(context / self.block_size)
        self._hidden = self._activations.new_zeros(tokens, model.config.hidden_size)
        self._images = ImageBuffers.for_model(model.config, tokens, self._activations)
        self._row_counts = ladder(min(LOGIT_ROWS, max(rows, tokens)))
        self._pair_work, self._head_work = _relative_work(model.config)
        self._outputs: list[int] = []
        self._useful_work = self._total_work = 0.0
        self.block_bytes = self.block_size * self._shape.token_values * (1 if self._fp8 else self._activations.itemsize)
        self.block_count = 0
        self.sampler = DeviceSampler(graphs.boundary)

    @property
    def padded_share(self) -> float | None:
        return 1 - self._useful_work / self._total_work if self._total_work else None

    def allocate(self, block_count: int) -> None:
        self.block_count = block_count
        shape = self._shape
        itemsize = self._activations.itemsize
        limits = BucketLimits(
            tokens=self._max_tokens,
            rows=self._max_rows,
            row_blocks=self._row_blocks,
            cache_blocks=block_count,
            key_bytes=2 * shape.token_values // shape.layers * itemsize,  # Gathered, and then joined to the new ones.
            pair_bytes=_MASK_BYTES + (_SCORE_COPIES * shape.heads * itemsize if self._has_scores else 0),
            pair_work=self._pair_work,
        )
        self.buckets = Buckets(limits)
        self._cache = StaticCache(shape, block_count, self._activations, self._fp8, self._ranges)
        self._defragmenter = Defragmenter(block_count)
        graphs = self._graphs
        self._module = PassModule(
            self._model, self._windows, self._cache, self._hidden, graphs.fp8, graphs.fused, self._images
        )
        self._run: Callable[..., object] | None = None

    def clear(self) -> None:
        """Zero the cache in place, since graphs go on using the tensors that they were recorded with."""
        self._cache.clear()
        self._useful_work = self._total_work = 0.0

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run every shape, largest first, so that the others fit into its memory."""
        self._outputs = [0]
        for _ in range(self._graphs.warm_up_runs):
            for shape in reversed(self.buckets.shapes):
                self._pass(np.zeros(packed_size(shape, self._shape.kv_heads), np.int32), shape)
            for slots in reversed(_COPIED_SLOTS):
                self._copy(np.zeros((2, slots), np.int64))
            for rows in reversed(self._row_counts):
                self.sampler.warm_up(self.logits([0] * rows))
        self._useful_work = self._total_work = 0.0

    @torch.inference_mode()
    def forward(self, step: Step) -> None:
        layout = StepLayout.of(step, self.block_size)
        tokens = np.array(step.tokens)
        copies = PendingCopies(layout, self.block_size)
        plan = StepPlan(layout, copies, self.buckets)
        defragmenter = self._defragmenter
        self._outputs = step.outputs
        if self._images:
            self._images.write(step)
            self._graphs.boundary()
        defragmenter.mark_used(layout.tables[layout.tables >= 0])
        if plan.decode_passes:
            front = min(each.shape.own_blocks for each in plan.decode_passes)
            self._copy(defragmenter.move_to_front(plan.own.blocks, front))
        for model_pass in (*plan.decode_passes, *plan.prefill_passes):
            self._pass(pack(model_pass, plan.own, tokens, layout, self._cache, defragmenter), model_pass.shape)
            self._total_work += self.buckets.work_of(model_pass.shape)
        self._useful_work += self.buckets.work(len(tokens), int(layout.positions.sum()) + len(tokens))
        self._copy(defragmenter.slots(copies.pairs()))

    def profile_run(self, step: Step) -> None:
        self._run = self._module
        super().profile_run(step)
        self._run = None

    @torch.inference_mode()
    def logits(self, outputs: list[int]) -> Tensor:
        places = [self._outputs[output] for output in outputs]
        places += places[:1] * (at_least(self._row_counts, len(places)) - len(places))
        self._useful_work += len(outputs) * self._head_work
        self._total_work += len(places) * self._head_work
        logits = self._model.logits(self._hidden.index_select(0, self._upload(np.array(places))))
        self._graphs.boundary()  # On a rank that does not sample, nothing else would run the head's collective.
        return logits

    def prepare_swap(self, model: Any) -> Any:
        return self._model.prepare_swap(model)

    def swap_weights(self, weights: Any) -> None:
        self._model.swap_weights(weights)

    def _pass(self, packed: NDArray[np.int32], shape: PassShape) -> None:
        inputs = self._upload(packed)
        if self._run is None:
            self._module(inputs, *shape)  # Fills the tables that are made on first use, outside of any graph.
            self._graphs.boundary()
            self._run = self._graphs.record(self._module)
        self._run(inputs, *shape)
        self._graphs.boundary()

    def _copy(self, pairs: Integers) -> None:
        """Copy slots of the cache. `pairs` is `[2, slots]`: the targets, and their sources."""
        for start in range(0, pairs.shape[1], _COPIED_SLOTS[-1]):
            part = pairs[:, start : start + _COPIED_SLOTS[-1]]
            padded = np.pad(part, ((0, 0), (0, at_least(_COPIED_SLOTS, part.shape[1]) - part.shape[1])), "edge")
            self._cache.copy(*(self._upload(self._cache.rows_of(slots)) for slots in padded))
            self._graphs.boundary()

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self._activations)


def _relative_work(config: Any) -> tuple[float, float]:
    """Return the cost of a query against a key, and of a row of logits, in units of a token's linear layers."""
    shape = CacheShape.of(config)
    width = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or 4 * width
    matrices = 3 if planned_support(config).gated_mlp else 2
    token = shape.layers * width * (2 * (shape.heads + shape.kv_heads) * shape.head_size + matrices * inner)
    return 2 * shape.layers * shape.heads * shape.head_size / token, width * config.vocab_size / token
