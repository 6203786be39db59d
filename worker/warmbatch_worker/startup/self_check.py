"""Runs a warm worker's self-check, and refuses a worker that fails it."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from warmbatch_worker.checkpoints.model import read_config
from warmbatch_worker.devices.monitor import DeviceMonitor
from warmbatch_worker.engines.base import Engine
from warmbatch_worker.engines.planned.engine import PlannedEngine
from warmbatch_worker.engines.planned.speculation.costs import StepCosts
from warmbatch_worker.errors import NotFinite, WrongAnswers
from warmbatch_worker.loading.quantization.calibration import run_to_end
from warmbatch_worker.options import option_name
from warmbatch_worker.profile import SelfCheck
from warmbatch_worker.runners.base import GenerativeModelRunner, ModelRunner
from warmbatch_worker.runners.padded import PaddedModelRunner
from warmbatch_worker.selfcheck.differences import RowDifferences, TokenChoice, token_differences, vector_differences
from warmbatch_worker.selfcheck.plain_encoder import PlainEncoder
from warmbatch_worker.selfcheck.rows import CheckRow, RowMaker, RowOptions
from warmbatch_worker.selfcheck.suspects import FailedWorker, remedies_for
from warmbatch_worker.selfcheck.verdict import Symptom, judge, symptom_of
from warmbatch_worker.text.base import Processor

log = logging.getLogger(__name__)

_REMEDIES_NAMED = 3
_FREE_DRAFTS = StepCosts(sizes=[1, 2**20], seconds=[1.0, 1.0])


class SelfChecker:
    def __init__(self, runner: ModelRunner, engine: Engine, processor: Processor, monitor: DeviceMonitor) -> None:
        self._runner = runner
        self._resolved = runner.resolved
        self._engine = engine
        self._processor = processor
        self._monitor = monitor

    @property
    def may_run_again(self) -> bool:
        """Whether the plain model follows new weights. On a CPU it would be a second copy, so it is not kept."""
        return self._runner.device.name != "cpu"

    def run(self) -> SelfCheck:
        """Return the result, or raise `WrongAnswers`. The engine must be idle, and is left with nothing cached."""
        maker = RowMaker(self._runner.tokenizer, self._processor, self._engine, self._row_options())
        batches = maker.embedding_batches() if self._resolved.embedding else maker.generation_batches()
        rows = [row for batch in batches for row in batch if row.is_compared]
        try:
            with _always_drafting(self._engine):
                for batch in batches:
                    run_to_end(self._engine, [row.sequence for row in batch])
        except NotFinite:
            raise self._refusal(SelfCheck(0, math.inf, 0.0), Symptom.NOT_FINITE, rows) from None
        with self._monitor.ignoring():
            self._engine.reset()
            found = self._differences(rows)
        if not self.may_run_again and isinstance(self._runner, GenerativeModelRunner):
            self._runner.drop_plain_model()
        check = judge(self._resolved, found)
        if check.difference > check.tolerance:
            raise self._refusal(check, symptom_of(found, check.tolerance), rows)
        log.info(f"The self-check passed: {self._finding(check)}.")
        return check

    def _row_options(self) -> RowOptions:
        runner = self._runner
        settings = self._resolved.settings
        has_batches = not isinstance(runner, PaddedModelRunner) or runner.generator.is_padded
        # A CPU has no code of its own for a full batch, and would take long over one.
        is_filled = has_batches and runner.device.name != "cpu"
        return RowOptions(
            full_batch=settings.max_num_seqs * settings.copies if is_filled else 0,
            has_buckets=runner.device.compiles_shapes,
            has_long_rows=runner.device.name == "cuda" and isinstance(self._engine, PlannedEngine),
            bucket_size=settings.gaudi.bucket_size,
            forced_tokens=len(self._forced_tokens()),
            is_search=settings.decoding.is_search,
            adapters=self._resolved.models.adapter_names,
            is_classifier=bool(self._resolved.labels),
        )

    def _forced_tokens(self) -> list[int]:
        """Return the tokens that `generate()` puts into an answer, whatever the model makes of them."""
        runner = self._runner
        if not isinstance(runner, PaddedModelRunner):
            return []
        words = (" " + word.strip() for word in self._resolved.settings.decoding.force_words)
        tokens = [token for word in words for token in runner.tokenizer.encode(word, add_special_tokens=False)]
        first = getattr(runner.generator.own_config, "forced_bos_token_id", None)
        return tokens if first is None else [*tokens, first]

    def _differences(self, rows: list[CheckRow]) -> list[RowDifferences]:
        runner = self._runner
        nudge = torch.finfo(getattr(torch, self._resolved.dtype)).eps
        if not isinstance(runner, GenerativeModelRunner):
            return vector_differences(rows, PlainEncoder(self._resolved), nudge)
        decoding = self._resolved.settings.decoding
        candidates = max(decoding.num_beams, decoding.contrastive_top_k or 1)
        choice = TokenChoice(candidates=candidates, forced=frozenset(self._forced_tokens()))
        return token_differences(rows, runner.plain_logprobs, nudge, choice)

    def _finding(self, check: SelfCheck) -> str:
        values = "vectors" if self._resolved.embedding else "log-probabilities"
        if self._resolved.labels:
            values = "logits"
        return (
            f"the {self._resolved.engine} engine's {values} differ from those of the model's plain forward pass by "
            f"{check.difference:.3g}, and rounding explains up to {check.tolerance:.3g}"
        )

    def _refusal(self, check: SelfCheck, symptom: Symptom, rows: list[CheckRow]) -> WrongAnswers:
        runner = self._runner
        worker = FailedWorker(
            resolved=self._resolved,
            config=read_config(self._resolved.models.main),
            mode=runner.device.mode,
            has_drafted=any(row.sequence.drafted for row in rows),
        )
        sentences = ["The self-check failed, so the worker serves nothing"]
        if symptom != Symptom.NOT_FINITE:
            sentences[0] += f": {self._finding(check)}"
        sentences.append(symptom)
        if remedies := remedies_for(worker, symptom)[:_REMEDIES_NAMED]:
            sentences.append(f"The likeliest cause is {remedies[0].feature}; {remedies[0].advice}")
            sentences += [f"If it is {remedy.feature}, {remedy.advice}" for remedy in remedies[1:]]
        else:
            sentences.append("No feature is left to turn off; try another card, or another release of its software")
        if math.isfinite(check.difference):
            sentences.append(f"To accept such a difference, raise {option_name('self_check_tolerance')}")
        return WrongAnswers(". ".join(sentences) + ".", check)


@contextmanager
def _always_drafting(engine: Engine) -> Iterator[None]:
    """Have a speculator draft whether or not that would be faster, so that the check covers it."""
    speculator = engine.speculator if isinstance(engine, PlannedEngine) else None
    if speculator is None:
        yield
        return
    measured = speculator.costs
    speculator.costs = _FREE_DRAFTS
    try:
        yield
    finally:
        speculator.costs = measured
