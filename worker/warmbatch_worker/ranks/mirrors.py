"""An engine runs on rank 0 alone. These stand between it and the model, and keep the other ranks in step."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from greenlet import GreenletExit
from torch import Tensor, distributed

from warmbatch_worker.config.settings import DecodingOptions
from warmbatch_worker.engines.padded.generator import Choice, HfGenerator, Hooks
from warmbatch_worker.engines.padded.shapes import BatchShape
from warmbatch_worker.engines.padded.slots.model import SlotModel
from warmbatch_worker.engines.planned.backend import ModelBackend
from warmbatch_worker.engines.planned.step import Step
from warmbatch_worker.engines.sampler import Sampler
from warmbatch_worker.errors import NotFinite
from warmbatch_worker.ranks.group import Ranks

_GIVE_UP = "give up"


class MirroredBackend(ModelBackend):
    """Repeats each call on every rank.

    The output head may be split too, so all ranks compute logits. Only rank 0 samples from them.
    """

    def __init__(self, own: ModelBackend, ranks: Ranks) -> None:
        self._own = own
        self._ranks = ranks
        self.block_size = own.block_size
        self.block_bytes = own.block_bytes
        self.block_count = own.block_count
        self.groups = own.groups

    @property
    def sampler(self) -> Sampler:  # type: ignore[override]
        return self._own.sampler

    @property
    def padded_share(self) -> float | None:
        return self._own.padded_share

    def allocate(self, block_count: int) -> None:
        self.block_count = block_count
        self._everywhere("allocate", block_count)

    def clear(self) -> None:
        self._everywhere("clear")

    def warm_up(self) -> None:
        self._everywhere("warm_up")

    def fall_back(self) -> str | None:
        how: str | None = self._everywhere("fall_back")
        return how

    def forward(self, step: Step) -> None:
        self._everywhere("forward", step)

    def profile_run(self, step: Step) -> None:
        self._everywhere("profile_run", step)

    def logits(self, outputs: list[int]) -> Tensor:
        logits: Tensor = self._everywhere("logits", outputs)
        return logits

    def _everywhere(self, method: str, *arguments: object) -> Any:
        with self._ranks.together(f"backend.{method}", *arguments):
            return getattr(self._own, method)(*arguments)


class MirroredSlots:
    """Repeats each call of a `SlotModel` on every rank. Rank 0 alone samples, and its next call carries the tokens."""

    def __init__(self, own: SlotModel, ranks: Ranks) -> None:
        self._own = own
        self._ranks = ranks

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def everywhere(*arguments: object) -> Any:
            with self._ranks.together(f"slots.{method}", *arguments):
                return getattr(self._own, method)(*arguments)

        return everywhere


class MirroredGenerator:
    """Every rank calls `generate()`, and goes on with rank 0's tokens, or in a search with its scores."""

    def __init__(self, own: HfGenerator, ranks: Ranks) -> None:
        self._own = own
        self._ranks = ranks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def generate(self, prompts: list[list[int]], shape: BatchShape, hooks: Hooks) -> Tensor:
        options = {
            name: value for name, value in hooks.options().items() if name not in ("streamer", "assistant_model")
        }
        with self._ranks.together("generate", self._own.decoding, prompts, shape, options):
            try:
                return self._own.generate(prompts, shape, _Leading(hooks, self._ranks))
            except (GreenletExit, NotFinite):  # From a hook, so the others are waiting in one.
                self._ranks.tell(_GIVE_UP)
                raise


def generate_along(
    generator: HfGenerator,
    receive: Callable[[], tuple[object]],
    decoding: DecodingOptions,
    prompts: list[list[int]],
    shape: BatchShape,
    options: dict[str, Any],
) -> None:
    """Repeat rank 0's call of `generate()` on another rank."""
    if decoding != generator.decoding:
        generator = generator.decoding_by(decoding)
    if generator.assistant is not None:
        options["assistant_model"] = generator.assistant
    with suppress(_GivenUp), torch.no_grad():
        generator.generate(prompts, shape, _Following(receive, options))


class _Leading:
    """The hooks on rank 0. They pass each decision on to the other ranks."""

    def __init__(self, hooks: Hooks, ranks: Ranks) -> None:
        self._hooks = hooks
        self._ranks = ranks
        self.options = hooks.options

    @property
    def is_done(self) -> bool:
        is_done = self._hooks.is_done
        self._ranks.tell(is_done)
        return is_done

    def choose(self, tokens: Tensor, logits: Tensor) -> Choice:
        choice = self._hooks.choose(tokens, logits)
        if isinstance(choice, list):
            self._ranks.tell(choice)
            return choice
        scores = choice.to(logits.dtype).contiguous()
        self._ranks.tell("scores")  # A hook may pause for days, and a wait in a collective has a time limit.
        distributed.broadcast(scores, 0)
        return scores


class _GivenUp(Exception):
    pass


class _Following:
    """The hooks on the other ranks. They wait for rank 0's decisions."""

    def __init__(self, receive: Callable[[], tuple[object]], options: dict[str, Any]) -> None:
        self._receive = receive
        self.options = lambda: options

    @property
    def is_done(self) -> bool:
        return bool(self._next())

    def choose(self, tokens: Tensor, logits: Tensor) -> Choice:
        if isinstance(word := self._next(), list):
            return word
        scores = torch.empty_like(logits, memory_format=torch.contiguous_format)
        distributed.broadcast(scores, 0)
        return scores

    def _next(self) -> object:
        (word,) = self._receive()
        if word == _GIVE_UP:
            raise _GivenUp
        return word
