"""The interface of a model runner. Under tensor parallel each rank has one runner."""

import functools
import gc
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from warmbatch_worker.checkpoints.model import check_finite, end_tokens, load_tokenizer
from warmbatch_worker.checkpoints.source import ModelSource
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.base import Engine
from warmbatch_worker.engines.planned.images.encoder import ImageEncoder
from warmbatch_worker.loading.adapters import tokenizer_source
from warmbatch_worker.loading.images import Vision
from warmbatch_worker.loading.loaders import load_model
from warmbatch_worker.loading.quantization.methods import Fp8Method, fp8_method
from warmbatch_worker.ranks.group import Ranks
from warmbatch_worker.selfcheck.plain_model import PlainModel, PlainRow, PlainShape, weightless_modules
from warmbatch_worker.text.base import Processor

Method = TypeVar("Method", bound=Callable[..., Any])


def on_every_rank(method: Method) -> Method:
    """Make a call on rank 0 run on all ranks. Its arguments must be plain data, or paths on this machine."""

    @functools.wraps(method)
    def call(runner: "ModelRunner", *arguments: object) -> Any:
        with runner.ranks.together(method.__name__, *arguments):
            return method(runner, *arguments)

    return cast(Method, call)


class ModelRunner(ABC):
    """Holds the model in one process, and builds an engine around it.

    The public methods are listed in the order in which the start-up calls them. Those without `on_every_rank` are
    called on rank 0 alone.
    """

    def __init__(self, resolved: ResolvedConfig, device: Device, ranks: Ranks) -> None:
        self.resolved = resolved
        self.device = device
        self.ranks = ranks
        self.tokenizer = load_tokenizer(tokenizer_source(resolved.models))
        self.model: Any = None

    @on_every_rank
    def load(self, source: ModelSource) -> None:
        self.model = self._prepare_model(load_model(self.resolved, source, self.device))

    @on_every_rank
    def place(self) -> None:
        if self.resolved.loader != "offload":
            self.device.place(self.model)
        elif self.resolved.settings.streams_weights:  # Otherwise FP8 has moved it.
            self.device.place_offloaded(self.model)

    @on_every_rank
    def accelerate(self) -> None:
        self._accelerate()

    @on_every_rank
    def settle_constants(self) -> None:
        self.device.settle_constants(self.model, self.resolved)

    @abstractmethod
    def create_engine(self) -> tuple[Engine, Processor]:
        """Build the engine and its processor. The device must hold nothing but the model, as this sizes the cache."""

    @abstractmethod
    def warm_up(self, engine: Engine) -> None:
        """Run every kernel and shape that rows will need, so that none is compiled during a job."""

    def fall_back(self, engine: Engine) -> str | None:
        """Give up a fast path that has given wrong answers. Return how the engine goes on, or None if it cannot."""
        return None

    @on_every_rank
    def end_warm_up(self) -> int | None:
        """Return how many graphs the device has compiled, if it compiles any."""
        self.model = None  # The engine holds what it needs of it.
        return self.device.end_warm_up()

    def padded_share(self) -> float | None:
        """Return the share of the arithmetic that went into padding, if the engine measures it."""
        return None

    def _prepare_model(self, model: Any) -> Any:
        """Return the module to serve, given the model as it was loaded. FP8 has not yet replaced any layer."""
        return model

    @abstractmethod
    def _accelerate(self) -> None:
        """Put the model, which is on its device, onto the device's kernels or graphs."""


class GenerativeModelRunner(ModelRunner):
    """The runner of a model that writes text. It can also calibrate for FP8, and swap weights while it serves."""

    _staged_weights: Any = None
    _unquantized: dict[str, nn.Module] | None = None
    _plain: PlainModel | None = None
    vision = Vision()

    @functools.cached_property
    def fp8(self) -> Fp8Method:
        return fp8_method(self.resolved, self.device)

    @functools.cached_property
    def image_encoder(self) -> ImageEncoder:
        return ImageEncoder()

    def use_vision(self, vision: Vision) -> None:
        """Serve the parts for images. Rank 0 alone has them, and hands their features to the other ranks."""
        self.vision = vision
        if vision.model is not None:
            self.device.place_vision(vision.model)
        self.image_encoder.model = vision.model

    # FP8. The first three methods measure the unquantized model, before `load`; `convert` comes after it.

    @on_every_rank
    def load_original(self, source: ModelSource) -> None:
        self.model = load_model(self.resolved, source, self.device, is_original=True)
        if self.resolved.original_fits:
            self.device.place(self.model)
        self._prepare_calibration()

    @on_every_rank
    def start_measuring(self, folder: Path) -> None:
        self.fp8.start_measuring(self.model, folder)

    @on_every_rank
    def finish_measuring(self, folder: Path) -> None:
        self.fp8.finish_measuring(self.model, folder)
        self.model.to("meta")  # Neural Compressor keeps its modules in globals.
        self._drop_original()

    @on_every_rank
    def drop_original(self) -> None:
        """Call it in place of the two methods above, if nothing is measured."""
        self._drop_original()

    def _drop_original(self) -> None:
        self._release_calibration()
        gc.collect()
        self.device.wait_for_ranks()

    @on_every_rank
    def convert(self, folder: Path) -> None:
        self._unquantized = weightless_modules(self.model)
        self.fp8.convert(self.model, folder)

    def greedy_engine(self, engine: Engine) -> Engine:
        """Return an engine like the given one, but without the operator's beam or contrastive search."""
        return engine

    @abstractmethod
    def _prepare_calibration(self) -> None:
        """Make `create_engine` work on the unquantized model, without graphs."""

    @abstractmethod
    def _release_calibration(self) -> None:
        """Free what `_prepare_calibration` and its engine allocated."""

    # The self-check.

    @on_every_rank
    def keep_plain_model(self) -> None:
        """Call it between `place` and `accelerate`."""
        self._plain = PlainModel(self.model, self.resolved, self.device.end_graph, self._unquantized or {})

    @on_every_rank
    def plain_logprobs(self, row: PlainRow, shape: PlainShape, nudge: float) -> Tensor:
        assert self._plain
        return self._plain.logprobs(row, shape, nudge)

    @on_every_rank
    def drop_plain_model(self) -> None:
        self._plain = None
        gc.collect()

    # New weights, once the model serves.

    @on_every_rank
    def stage_weights(self, resolved: ResolvedConfig, source: ModelSource) -> frozenset[int]:
        """Read new weights onto the host, beside those that serve, and return the new model's end tokens."""
        model = load_model(resolved, source, self.device)
        check_finite(model, source)
        tokenizer = load_tokenizer(tokenizer_source(resolved.models))
        ends = end_tokens(model.config, tokenizer, model.generation_config)
        self._staged_weights = self._prepare_swap(model)
        return ends

    @on_every_rank
    def swap_weights(self) -> None:
        """Serve the staged weights and stage the old ones, so that a second call undoes the first."""
        self._swap_weights(self._staged_weights)

    @on_every_rank
    def drop_staged_weights(self) -> None:
        self._staged_weights = None
        gc.collect()

    @abstractmethod
    def _prepare_swap(self, model: Any) -> Any:
        """Return a model's weights in the form that `_swap_weights` takes. Raise `Refused` if they do not fit."""

    @abstractmethod
    def _swap_weights(self, staged: Any) -> None:
        """Serve the staged weights, and leave the old ones in their place."""
