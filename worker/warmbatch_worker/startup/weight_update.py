"""New weights for a warm model. Nothing is compiled again, and whatever fails leaves the old ones serving."""

from dataclasses import replace
from typing import Any

import torch

from warmbatch_worker.checkpoints import model as loading
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.engines.base import Engine, dummy_run
from warmbatch_worker.errors import NotFinite, Refused, first_line
from warmbatch_worker.loading.adapters import adaptation_of, tokenizer_source
from warmbatch_worker.loading.loaders import check_takes_new_weights, shared_source
from warmbatch_worker.loading.source import Models
from warmbatch_worker.runners.base import GenerativeModelRunner, ModelRunner
from warmbatch_worker.text.base import Processor
from warmbatch_worker.text.processor import TextProcessor

_NO_PART_OF_THE_SHAPE = (
    *("_name_or_path", "architectures", "transformers_version", "dtype", "torch_dtype", "use_cache"),
    *("initializer_range", "_token_id", "dropout", "pdrop", "output_router_logits", "router_aux_loss_coef"),
)


class RunnerWeightSwapper:
    def __init__(self, runner: ModelRunner, engine: Engine, processor: Processor) -> None:
        self._runner, self._engine, self._processor = runner, engine, processor

    def check(self, models: Models) -> None:
        self._plan_for(models)

    def swap(self, models: Models) -> tuple[Processor, str]:
        runner, plan = self._runner, self._plan_for(models)
        assert isinstance(runner, GenerativeModelRunner)  # An embedding model has been refused.
        tokenizer, source = loading.load_tokenizer(tokenizer_source(models)), shared_source(plan)
        if plan.ranks > 1:  # A rank that fails ends the worker, so whatever can be wrong must be found before.
            loading.check_finite(loading.load_weights(source, getattr(torch, plan.dtype)), source)
        try:
            end_tokens = runner.stage_weights(plan, source)
            runner.swap_weights()
            self._try_or_undo(runner, models)
        finally:
            runner.drop_staged_weights()
        assert isinstance(self._processor, TextProcessor)
        return self._processor.for_tokenizer(tokenizer, end_tokens), plan.variant()

    def _try_or_undo(self, runner: GenerativeModelRunner, models: Models) -> None:
        self._engine.reset()  # Cached prefixes are the old weights'.
        try:
            dummy_run(self._engine, tokens=1)
        except NotFinite as error:
            runner.swap_weights()
            self._engine.reset()
            raise Refused(f"Cannot use the weights of {models.main.name}: {first_line(error)}.") from error

    def _plan_for(self, models: Models) -> ResolvedConfig:
        old, name = self._runner.resolved, models.main.name
        was, config = loading.read_config(old.models.main), loading.read_config(models.main)
        check_takes_new_weights(old, was)
        if key := _first_difference(was, config):
            raise Refused(f"{name} differs from {old.models.main.name} in its {key}; run it on a worker of its own.")
        if loading.load_tokenizer(tokenizer_source(models)).get_vocab() != self._runner.tokenizer.get_vocab():
            raise Refused(f"{name} has another vocabulary than {old.models.main.name}; run it on a worker of its own.")
        plan = replace(old, models=models, adaptation=adaptation_of(models, config))
        check_takes_new_weights(plan, config)
        return plan


def _first_difference(old: Any, new: Any) -> str | None:
    """Trainers add keys of their own, which no model reads."""
    was, now = old.to_dict(), new.to_dict()
    keys = ("model_type", "quantization_config", *type(old)().to_dict())
    return next((key for key in keys if was.get(key) != now.get(key) and not key.endswith(_NO_PART_OF_THE_SHAPE)), None)
