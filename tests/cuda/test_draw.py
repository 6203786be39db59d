"""The kernel that draws tokens gives what the host's sampler gives."""

import copy
import random

import pytest
import torch

from support.cuda import DEVICE
from support.sampling import HOST, random_batch, random_logits, unfinished
from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.engines.planned.triton_backend.sampler import TritonSampler
from warmbatch_worker.engines.sampler import GREEDY, SamplingArgs
from warmbatch_worker.errors import NotFinite
from warmbatch_worker.request import Sampling


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)  # In bfloat16 many logits tie.
@pytest.mark.parametrize(("vocabulary", "seeds"), [(11, 4), (300, 4), (9001, 2)])
def test_it_samples_what_the_host_samples(vocabulary, seeds, dtype):
    sampler = TritonSampler()
    for seed in range(seeds):
        sequences = random_batch(seed, vocabulary)
        expected = copy.deepcopy(sequences)
        for step in range(2):
            logits = random_logits(seed + step, vocabulary, dtype)
            sampler.sample(logits.to(DEVICE), unfinished(sequences))
            HOST.sample(logits, unfinished(expected))
        assert [one and (one.tokens, one.failure) for one in sequences] == [
            one and (one.tokens, one.failure) for one in expected
        ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("offset", [-40.0, 0.0], ids=["all negative", "around zero"])
def test_cuts_keep_the_tokens_that_tie_at_their_edge(offset, dtype):
    choices = random.Random(0)
    cuts = [(0, 1.0, 0.0), (5, 1.0, 0.0), (0, 0.6, 0.0), (0, 0.0, 0.0), (0, 1.0, 0.2), (900, 0.9, 0.01)]
    row_args = [SamplingArgs(0.8, *cut, uniform) for cut in cuts for uniform in (0.0, choices.random())]
    logits = (torch.randn(len(row_args), 4200, generator=torch.Generator().manual_seed(0)).round() + offset).to(dtype)
    assert TritonSampler().draw(logits.to(DEVICE), row_args) == HOST.draw(logits.float(), row_args)


def test_a_tie_goes_to_the_lowest_id_and_a_row_without_tokens_gets_none():
    logits = torch.full((3, 9001), -torch.inf, device=DEVICE)
    logits[0, [4100, 4099, 9000]] = 1.0
    logits[2, 9000] = -5.0
    assert TritonSampler().draw(logits, [GREEDY, SamplingArgs(1.0), SamplingArgs(1.0, 3, 0.5)]) == [4099, -1, 9000]


@pytest.mark.parametrize("allowed", [None, [3]])
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf])
def test_a_bad_logit_is_noticed_even_where_it_is_ruled_out(value, allowed):
    logits = torch.zeros(1, 5000, device=DEVICE)
    logits[0, 4500] = value
    for temperature in (0.0, 1.0):
        params = SamplingParams(Sampling(temperature=temperature, allowed_token_ids=allowed), max_tokens=1)
        with pytest.raises(NotFinite):
            TritonSampler().sample(logits, [Sequence([1], params, seed=0)])
