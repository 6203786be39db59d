"""The model as one process holds it, and what the start-up does to it. Under tensor parallel each rank has one."""

import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from warmbatch_worker.checkpoints.model import check_finite, end_tokens, load_tokenizer
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.base import Engine
from warmbatch_worker.loading.adapters import tokenizer_source
from warmbatch_worker.loading.loaders import load_model
from warmbatch_worker.loading.quantization import fp8
from warmbatch_worker.loading.source import ModelSource
from warmbatch_worker.ranks.group import Ranks
from warmbatch_worker.text.base import Processor

Method = TypeVar("Method", bound=Callable[..., Any])


def on_every_rank(method: Method) -> Method:
    """Its arguments must be plain data. Paths are fine, since the ranks share a machine."""

    @functools.wraps(method)
    def call(runner: "ModelRunner", *arguments: object) -> Any:
        with runner.ranks.together(method.__name__, *arguments):
            return method(runner, *arguments)

    return cast(Method, call)


class ModelRunner:
    """The steps are in their order. An engine adds the parts that are its own."""

    def __init__(self, resolved: ResolvedConfig, device: Device, ranks: Ranks) -> None:
        self.resolved, self.device, self.ranks = resolved, device, ranks
        self.tokenizer = load_tokenizer(tokenizer_source(resolved.models))
        self.model: Any = None
        self._staged: Any = None

    # FP8's calibration.

    @on_every_rank
    def load_original(self, source: ModelSource) -> None:
        self.model = load_model(self.resolved, source, self.device, is_original=True)
        if self.resolved.original_fits:
            self.device.place(self.model)
        self._adopt_original()

    @on_every_rank
    def start_measuring(self, config: dict[str, Any], folder: Path) -> None:
        fp8.start_measuring(self.model, config, fp8.files_of(folder, self.device.rank), self.resolved.original_fits)

    @on_every_rank
    def finish_measuring(self) -> None:
        fp8.finish_measuring(self.model)
        self.model.to("meta")  # Neural Compressor keeps its modules in globals.
        self._let_go()
        gc.collect()
        self.device.wait_for_ranks()

    # The model that serves.

    @on_every_rank
    def load(self, source: ModelSource) -> None:
        self.model = load_model(self.resolved, source, self.device)
        self._adopt()

    @on_every_rank
    def convert(self, config: dict[str, Any], folder: Path) -> None:
        fp8.convert(self.model, config, fp8.files_of(folder, self.device.rank))

    @on_every_rank
    def place(self) -> None:
        if self.resolved.route != "offload":  # That one is where it belongs, or FP8 has moved it.
            self.device.place(self.model)

    @on_every_rank
    def settle_constants(self) -> None:
        self.device.settle_constants(self.model, self.resolved)

    @on_every_rank
    def accelerate(self) -> None:
        self._accelerate()

    @on_every_rank
    def end_warm_up(self) -> int | None:
        self.model = None  # The engine holds what it needs of it.
        return self.device.end_warm_up()

    # New weights, once it serves.

    @on_every_rank
    def stage_weights(self, resolved: ResolvedConfig, source: ModelSource) -> frozenset[int]:
        """Reads them onto the host, beside those that serve. Returns their end tokens."""
        fresh = load_model(resolved, source, self.device)
        check_finite(fresh, source)
        ends = end_tokens(fresh.config, load_tokenizer(tokenizer_source(resolved.models)), fresh.generation_config)
        self._staged = self._prepare_swap(fresh)
        return ends

    @on_every_rank
    def swap_weights(self) -> None:
        """The old ones are then staged, so a second call undoes the first."""
        self._swap_weights(self._staged)

    @on_every_rank
    def drop_staged_weights(self) -> None:
        self._staged = None
        gc.collect()

    # For rank 0 alone.

    def engine(self) -> tuple[Engine, Processor]:
        """Call it while the device holds nothing but the model, since it sizes the cache."""
        raise NotImplementedError

    def greedy_engine(self, engine: Engine) -> Engine:
        """Like that one, but without the operator's searches."""
        return engine

    def warm_up(self, engine: Engine) -> None:
        raise NotImplementedError

    def padded_share(self) -> float | None:
        return None

    def _adopt_original(self) -> None:
        raise NotImplementedError

    def _let_go(self) -> None:
        raise NotImplementedError

    def _adopt(self) -> None:
        """Before FP8 replaces any layer."""

    def _accelerate(self) -> None:
        raise NotImplementedError

    def _prepare_swap(self, fresh: Any) -> Any:
        raise NotImplementedError

    def _swap_weights(self, staged: Any) -> None:
        raise NotImplementedError
