"""Tries a model of an unlisted type on the planned engine, before any weight is read."""

import warnings
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from warmbatch_worker.architectures.table import planned_support
from warmbatch_worker.checkpoints.model import position_limit
from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.engines.planned.backend import DeviceBackend
from warmbatch_worker.engines.planned.cpu.backend import CpuBackend
from warmbatch_worker.engines.planned.engine import PlannedEngine
from warmbatch_worker.engines.planned.static.backend import GraphSupport, StaticBackend
from warmbatch_worker.engines.planned.torch_backend.backend import TorchBackend
from warmbatch_worker.errors import first_line
from warmbatch_worker.request import Sampling
from warmbatch_worker.selfcheck.inspection import feature_in_code, feature_in_config
from warmbatch_worker.selfcheck.module_copy import copy_modules
from warmbatch_worker.selfcheck.twin import build_twin

_CONTEXT = 80
_ANSWER = 3
_STEP_TOKENS = 48
_BLOCKS = 8
_TOLERANCE = 1e-3  # As a share of the spread of the log-probabilities. Rounding stays a hundred times below it.


def why_trial_fails(config: Any, context: int, device: str, has_static_shapes: bool) -> str | None:
    """Return why the planned engine must not run this model, or None if it gives transformers' own answers.

    The trial runs on the host, with the CPU's kernels or with the torch operations that stand for a card's.
    """
    name = f"this {config.model_type} model"
    try:
        with torch.inference_mode(), warnings.catch_warnings(action="ignore"):
            if feature := feature_in_config(config):
                return f"{name} has {feature}"
            if not MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._supports_attention_backend:
                return f"{name} has attention code that cannot be replaced"
            twin = build_twin(config)
            if feature := feature_in_code(twin, context):
                return f"{name} has {feature}"
            if any("expert" in each for each in twin.state_dict()) and not planned_support(config).mixture_of_experts:
                return f"{name} has experts that its configuration does not name"
            length = min(_CONTEXT, position_limit(config) or _CONTEXT)
            backend = _backend(copy_modules(twin), length, device, has_static_shapes)
            if not _difference(twin, _run_rows(backend, length, twin.config.vocab_size)) <= _TOLERANCE:
                return f"{name} gave other log-probabilities than transformers in a trial"
    except Exception as error:  # Code that nobody has run in this way can fail in any way.
        return f"{name} failed in a trial ({type(error).__name__}: {first_line(error)})"
    return None


def _backend(model: Any, context: int, device: str, has_static_shapes: bool) -> DeviceBackend:
    if has_static_shapes:
        return StaticBackend(model, context, rows=4, tokens=_STEP_TOKENS, graphs=GraphSupport())
    if device == "cpu" and not planned_support(model.config).keeps_experts:
        return CpuBackend(model, context)
    return TorchBackend(model, context)


def _run_rows(backend: DeviceBackend, context: int, vocabulary: int) -> list[Sequence]:
    """Run rows that are cut into chunks, share a step, and share a prefix."""
    tokens = torch.randint(vocabulary, (context - _ANSWER,), generator=torch.Generator().manual_seed(0)).tolist()
    params = SamplingParams(Sampling(temperature=0.0), max_tokens=_ANSWER, logprobs=0)
    sequences = [
        Sequence(tokens, params, seed=0, prompt_logprobs=0),
        Sequence(tokens[::-4], params, seed=0, prompt_logprobs=0),
        Sequence([*tokens[:-5], vocabulary - 1], params, seed=0),
    ]
    backend.allocate(_BLOCKS)
    engine = PlannedEngine(backend, len(sequences), _STEP_TOKENS)
    engine.add(sequences)
    while not all(sequence.finished for sequence in sequences):
        engine.step()
    return sequences


def _difference(twin: Any, sequences: list[Sequence]) -> float:
    """Return the largest difference from the twin's own forward pass, as a share of the spread of its results."""
    differences = []
    for sequence in sequences:
        tokens = torch.tensor([sequence.prompt + sequence.tokens])
        logprobs = twin(input_ids=tokens[:, :-1], use_cache=False).logits[0].log_softmax(-1)
        ours = torch.tensor([score.logprob for score in sequence.prompt_scores + sequence.scores])
        expected = logprobs.gather(1, tokens[0, 1:, None])[-len(ours) :, 0]
        differences.append((ours - expected).abs().max() / logprobs.std())
    return float(torch.stack(differences).max())
