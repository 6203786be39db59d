"""The sampler for cards gives what the host's sampler gives, in shapes that its warm-up has run."""

import copy
import random
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from support.sampling import HOST, ROWS, random_batch, random_logits, random_sequence, unfinished
from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.engines.device_sampler.sampler import DeviceSampler
from warmbatch_worker.engines.device_sampler.tables import WIDTHS, RowTables
from warmbatch_worker.engines.sampler import SamplingArgs
from warmbatch_worker.errors import NotFinite
from warmbatch_worker.request import Sampling


def assert_same_scores(scores, expected):
    assert [(score.logprob, score.rank) for score in scores] == [(score.logprob, score.rank) for score in expected]
    for score, other in zip(scores, expected, strict=True):  # Tokens that tie may come in either order.
        assert [value for _, value in score.alternatives] == [value for _, value in other.alternatives]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)  # In bfloat16 many logits tie.
@pytest.mark.parametrize("vocabulary", [11, 256, 3001])
def test_it_samples_what_the_host_samples(vocabulary, dtype):
    sampler = DeviceSampler()
    for seed in range(15):
        sequences = random_batch(seed, vocabulary)
        expected = copy.deepcopy(sequences)
        for step in range(6):
            logits = random_logits(seed + step // 2, vocabulary, dtype)  # Repeated, so that penalties matter.
            active = unfinished(sequences)
            processed = HOST.process(logits, unfinished(expected))
            torch.testing.assert_close(sampler.process(logits, active), processed, rtol=0, atol=0, equal_nan=True)
            ids = sampler.sample(logits, active)
            HOST.sample(logits, unfinished(expected))
            assert 0 <= ids.min() <= ids.max() < vocabulary
            for row, (one, other) in enumerate(zip(active, expected, strict=True)):
                if one:
                    assert (one.tokens, one.failure) == (other.tokens, other.failure)
                    assert one.failure or ids[row] == one.tokens[-1]
                    assert_same_scores(one.scores, other.scores)


@pytest.mark.parametrize("vocabulary", [11, 3001])
def test_it_scores_prompts_as_the_host_does(vocabulary):
    first, second = (random_sequence(random.Random(seed), vocabulary) for seed in range(2))
    first.prompt_logprobs = 3
    second.prompt_logprobs = 25
    sequences = [first, first, second, first, second]
    expected = copy.deepcopy(sequences)
    logits = torch.randn(ROWS, vocabulary, generator=torch.Generator().manual_seed(0))
    DeviceSampler().score_prompts(logits, sequences)
    HOST.score_prompts(logits, expected)
    assert len(first.prompt_scores) == 3
    assert [one.prompt_scores for one in sequences] == [one.prompt_scores for one in expected]


def test_a_row_does_not_depend_on_its_neighbours():
    sampler = DeviceSampler()
    for seed in range(30):
        sequences = random_batch(seed, 3001)
        logits = random_logits(seed, 3001).round()  # Hundreds of tokens tie.
        alone = copy.deepcopy(sequences)
        sampler.sample(logits, sequences)
        for row, (one, other) in enumerate(zip(sequences, alone, strict=True)):
            if one:
                sampler.sample(logits[row : row + 1], [other])
                assert (one.tokens, one.scores) == (other.tokens, other.scores)


@pytest.mark.parametrize("top_p", [0.01, 0.5, 1.0])
def test_top_k_keeps_ties_beyond_its_candidates(top_p):
    logits = torch.zeros(200, 1000)
    logits[:, :3] = 3.0
    row_args = [SamplingArgs(1.0, 5, top_p, 0.0, (row + 0.5) / 200) for row in range(200)]
    assert DeviceSampler().draw(logits, row_args) == HOST.draw(logits, row_args)


@pytest.mark.parametrize("sampler", [HOST, DeviceSampler()], ids=["host", "device"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_logit_is_noticed_even_where_it_is_ruled_out(sampler, value):
    logits = torch.zeros(1, 300)
    logits[0, 7] = value
    sequence = Sequence([1, 2], SamplingParams(Sampling(allowed_token_ids=[3]), max_tokens=1, logprobs=1), seed=0)
    for call in (sampler.sample, sampler.process, sampler.score_prompts):
        with pytest.raises(NotFinite):
            call(logits, [sequence])
    with pytest.raises(NotFinite):
        sampler.draw(logits, [SamplingArgs(1.0)])
    assert not sequence.tokens


class Stages(TorchDispatchMode):
    """Collects the operations between two boundaries with their shapes, as a device that compiles lazily does."""

    def __init__(self):
        super().__init__()
        self.seen = set()
        self._current = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if not operation.is_view:
            described = tree_map_only(torch.Tensor, lambda each: (each.shape, each.stride(), each.dtype), arguments)
            self._current.append(f"{operation} {described}")
        return operation(*arguments, **keywords or {})

    def boundary(self):
        self.seen.add(tuple(self._current))
        self._current = []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_warm_up_runs_every_stage(dtype):
    stages = Stages()
    sampler = DeviceSampler(stages.boundary)
    logits = torch.randn(ROWS, 3001, generator=torch.Generator().manual_seed(0)).to(dtype)
    with stages:
        sampler.warm_up(logits)
        warmed = set(stages.seen)
        stages.seen.clear()
        for seed in range(25):
            sequences = random_batch(seed, 3001)
            sampler.process(logits, sequences)
            sampler.score_prompts(logits, [one for one in sequences if one])
            sampler.sample(logits, sequences)
            sampler.draw(logits, [SamplingArgs(seed % 2, top_k=seed // 2)])
    assert stages.seen <= warmed
    assert len(stages.seen) >= len(warmed) - 2  # A narrow table after a full one is rare.


def test_no_scatter_names_a_token_twice():
    sampling = Sampling(repetition_penalty=1.2, frequency_penalty=0.5, logit_bias={1: 2.0, 4000: 1.0})
    sequence = Sequence([*range(3000)] * 2, SamplingParams(sampling, max_tokens=9), seed=0, tokens=[1, 1, 4000, 4001])
    tables = list(RowTables().adjustments({1: sequence}, rows=2, vocabulary=5000))
    assert [table.shape for table in tables] == [(4, 2, WIDTHS[-1])] * 2
    assert all(len(set(row)) == len(row) for table in tables for row in table[0])
    named = np.concatenate([table[0, 1] for table in tables])
    assert sorted(named[named < 5000]) == [*range(3000), 4000, 4001]


def test_the_sampler_does_not_keep_a_sequence_alive():
    sampler = DeviceSampler()
    sequence = Sequence([1], SamplingParams(Sampling(repetition_penalty=2.0), max_tokens=9), seed=0)
    sampler.sample(torch.zeros(1, 9), [sequence])
    reference = weakref.ref(sequence)
    del sequence
    assert reference() is None
