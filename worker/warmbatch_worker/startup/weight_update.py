"""Gives a warm model new weights. Nothing is compiled again, and whatever fails leaves the old ones serving."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from warmbatch_worker.checkpoints import model as checkpoint
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.fingerprint import variant_of
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.validation import check_takes_new_weights
from warmbatch_worker.engines.base import Engine, dummy_run
from warmbatch_worker.errors import NotFinite, Refused, WrongAnswers
from warmbatch_worker.loading.adapters import adaptation_of, tokenizer_source
from warmbatch_worker.loading.images import load_vision
from warmbatch_worker.loading.loaders import shared_source
from warmbatch_worker.runners.base import GenerativeModelRunner, ModelRunner
from warmbatch_worker.text.base import Processor
from warmbatch_worker.text.processor import TextProcessor

# A key of the configuration that ends with one of these may differ between the old weights and the new.
_IGNORED_KEYS = (
    "_name_or_path",
    "architectures",
    "transformers_version",
    "dtype",
    "use_cache",
    "initializer_range",
    "_token_id",
    "dropout",
    "pdrop",
    "output_router_logits",
    "router_aux_loss_coef",
)


class RunnerWeightSwapper:
    def __init__(
        self, runner: ModelRunner, engine: Engine, processor: Processor, self_check: Callable[[], object] | None
    ) -> None:
        self._self_check = self_check
        self._runner = runner
        self._engine = engine
        self._processor = processor

    def check(self, models: Models) -> None:
        self._resolve(models)

    def swap(self, models: Models) -> tuple[Processor, str]:
        runner = self._runner
        resolved = self._resolve(models)
        assert isinstance(runner, GenerativeModelRunner)  # An embedding model has been refused.
        tokenizer = checkpoint.load_tokenizer(tokenizer_source(models))
        source = shared_source(resolved)
        if resolved.ranks > 1:  # A rank that fails ends the worker, so whatever can be wrong must be found before.
            checkpoint.check_finite(checkpoint.load_weights(source, getattr(torch, resolved.dtype)), source)
        vision = load_vision(resolved)
        try:
            end_tokens = runner.stage_weights(resolved, source)
            runner.swap_weights()
            self._try_or_undo(runner, models)
        finally:
            runner.drop_staged_weights()
        runner.use_vision(vision)
        assert isinstance(self._processor, TextProcessor)
        return self._processor.for_tokenizer(tokenizer, end_tokens, vision.facts), variant_of(resolved)

    def _try_or_undo(self, runner: GenerativeModelRunner, models: Models) -> None:
        self._engine.reset()  # Cached prefixes are the old weights'.
        try:
            dummy_run(self._engine, tokens=1)
            if self._self_check:
                self._self_check()
        except (NotFinite, WrongAnswers) as error:
            runner.swap_weights()
            self._engine.reset()
            raise Refused(f"Cannot use the weights of {models.main.name}: {error}") from error

    def _resolve(self, models: Models) -> ResolvedConfig:
        """Return the worker's configuration with the new models, or refuse them."""
        old = self._runner.resolved
        name = models.main.name
        old_config = checkpoint.read_config(old.models.main)
        config = checkpoint.read_config(models.main)
        check_takes_new_weights(old)
        if key := _first_difference(old_config, config):
            raise Refused(f"{name} differs from {old.models.main.name} in its {key}; run it on a worker of its own.")
        if checkpoint.load_tokenizer(tokenizer_source(models)).get_vocab() != self._runner.tokenizer.get_vocab():
            raise Refused(f"{name} has another vocabulary than {old.models.main.name}; run it on a worker of its own.")
        resolved = replace(
            old,
            models=models,
            adaptation=adaptation_of(models, config),
            runs_own_code=checkpoint.runs_own_code(models.main, config),
        )
        check_takes_new_weights(resolved)
        return resolved


def _first_difference(old: Any, new: Any) -> str | None:
    """Return the first key in which two configurations differ. Keys that a trainer has added do not count."""
    old_values = old.to_dict()
    new_values = new.to_dict()
    for key in ("model_type", "quantization_config", *type(old)().to_dict()):
        if old_values.get(key) != new_values.get(key) and not key.endswith(_IGNORED_KEYS):
            return str(key)
    return None
