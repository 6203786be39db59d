"""Drives the planned engine on token ids."""

import random

import pytest
import torch

from support.models.decoders import CONTEXT, VOCABULARY, tiny_model
from warmbatch_worker.architectures.table import why_not_planned
from warmbatch_worker.devices.cuda_graphs import CudaGraphs
from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.engines.planned.cpu.backend import CpuBackend
from warmbatch_worker.engines.planned.engine import PlannedEngine
from warmbatch_worker.engines.planned.static.backend import GraphSupport, StaticBackend
from warmbatch_worker.engines.planned.static.mixture import make_mixtures_static
from warmbatch_worker.engines.planned.torch_backend.backend import TorchBackend
from warmbatch_worker.request import Sampling

_ON_CUDA = [pytest.mark.device, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
# "torch" and "static" are the cards' code on the CPU.
_TORCH = pytest.param("torch", marks=pytest.mark.main_environment_only)  # "static" runs the same model classes.
BACKENDS = ["cpu", _TORCH, "static", *(pytest.param(kind, marks=_ON_CUDA) for kind in ("cuda", "cuda-graphs"))]


def backend_for(kind, variant="llama", dtype=torch.float32):
    if reason := why_not_planned((model := tiny_model(variant, dtype)).config):
        pytest.skip(reason)
    return backend_of(kind, model)


def backend_of(kind, model):
    if kind == "cpu":
        return CpuBackend(model, CONTEXT)
    if kind == "int8":
        return CpuBackend(model, CONTEXT, int8=True)
    model.to("cuda" if kind.startswith("cuda") else "cpu")
    if kind in ("torch", "cuda"):
        return TorchBackend(model, CONTEXT)
    make_mixtures_static(model)
    graphs = GraphSupport(CudaGraphs().by_shape) if kind == "cuda-graphs" else GraphSupport()
    return StaticBackend(model, CONTEXT, 32, 512, graphs)


def make_sequence(prompt, max_tokens, seed=0, prompt_logprobs=None, temperature=0.0, **sampling):
    params = SamplingParams(Sampling(temperature=temperature, **sampling), max_tokens, logprobs=3)
    return Sequence(list(prompt), params, seed, prompt_logprobs)


def generate(backend, sequences, blocks=64, max_sequences=32, budget=512, speculator=None):
    if blocks:
        backend.allocate(blocks)
    engine = PlannedEngine(backend, max_sequences, budget, speculator)
    for one in sequences:
        engine.check(one)
    engine.add(sequences)
    finished = []
    while len(finished) < len(sequences):
        finished += engine.step()
    return engine


def prompt_tree(seed=0):
    """Return prompts that part ways before, at and after the edges of blocks, at odd and even places."""
    choices = random.Random(seed)

    def tokens(count):
        return [choices.randrange(3, VOCABULARY) for _ in range(count)]

    trunk = tokens(150)
    branches = [
        trunk[:shared] + tokens(own) for shared, own in [(5, 56), (63, 0), (64, 0), (65, 60), (128, 1), (141, 9)]
    ]
    return [trunk, trunk, *branches, tokens(1), tokens(62)]
