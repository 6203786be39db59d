"""Sampled tokens follow the distribution that transformers' own processors define."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from scipy.stats import chi2_contingency, chisquare
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from support.engines import BACKENDS, backend_for, generate, make_sequence
from support.models.decoders import VOCABULARY, tiny_model
from warmbatch_worker.engines.sampler import SamplingArgs
from warmbatch_worker.request import Sampling

PROMPT = [5, 6, 7]


def expected_shares(temperature, top_k=0, top_p=1.0, min_p=0.0):
    logits = tiny_model()(torch.tensor([PROMPT])).logits[:, -1]
    warpers = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or VOCABULARY)]
    for warper in [*warpers, TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)]:
        logits = warper(None, logits)
    return logits[0].double().softmax(-1)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_p": 0.8},
        {"temperature": 1.7, "top_k": 7},
        {"temperature": 1.0, "min_p": 0.15},
        {"temperature": 1.3, "top_k": 40, "top_p": 0.7, "min_p": 0.05},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", BACKENDS)
def test_distribution(kind, options):
    draws = 6000
    sequences = [make_sequence(PROMPT, 1, seed=seed, **options) for seed in range(draws)]
    generate(backend_for(kind), sequences, blocks=700, max_sequences=500)
    seen = torch.bincount(torch.tensor([one.tokens[0] for one in sequences]), minlength=VOCABULARY).double()
    expected = expected_shares(**options) * draws
    assert seen[expected == 0].sum() == 0
    assert seen[expected > 20].min() > 0
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    bins = [[*counts[common], *([counts[rare].sum()] if rare.any() else [])] for counts in (seen, expected)]
    assert chisquare(*bins).pvalue > 1e-3


def test_each_position_is_sampled_independently():
    even = {"allowed_token_ids": [10, 11], "temperature": 1e6}
    sequences = [make_sequence(PROMPT, 2, seed=seed, **even) for seed in range(2000)]
    generate(backend_for("cpu"), sequences, blocks=700, max_sequences=500)
    pairs = Counter(tuple(one.tokens) for one in sequences)
    assert chi2_contingency([[pairs[first, second] for second in (10, 11)] for first in (10, 11)]).pvalue > 1e-3


@pytest.mark.parametrize("kind", BACKENDS)
def test_the_edges_of_sampling(kind):
    almost_one = 1 - 2**-53
    logits = torch.full((7, VOCABULARY), -torch.inf, device="cuda" if kind == "cuda" else "cpu")
    logits[:5, [3, 200, 300]] = logits.new_tensor([1.0, 2.0, 1.5])
    cases = [
        (SamplingArgs(1.0, 0, 1.0, 0.0, 0.0), 3),
        (SamplingArgs(1.0, 0, 1.0, 0.0, almost_one), 300),
        (SamplingArgs(1.0, 0, 0.0, 0.0, almost_one), 200),
        (SamplingArgs(1.0, 0, 1.0, 1.0, 0.0), 200),
        (SamplingArgs(1.0, 10**9, 1.0, 0.0, 0.0), 3),
        (SamplingArgs(1.0, 5, 0.5, 0.0, 0.5), -1),
        (SamplingArgs(0.0, 0, 1.0, 0.0, 0.0), -1),
    ]
    assert backend_for(kind).sampler.draw(logits, [draw for draw, _ in cases]) == [token for _, token in cases]


# For each field of `Sampling`, a value that changes the answer. The processor turns `bad_words` into token ids.
EFFECTIVE_VALUES = {
    "temperature": 0.3,
    "top_p": 0.3,
    "top_k": 2,
    "min_p": 0.7,
    "frequency_penalty": -2.0,
    "presence_penalty": -2.0,
    "repetition_penalty": 0.3,
    "logit_bias": {9: 20.0},
    "allowed_token_ids": [9, 10],
}


@pytest.mark.parametrize("field", sorted(set(Sampling.__struct_fields__) - {"bad_words"}))
def test_every_sampling_field_takes_effect_whether_or_not_scores_are_asked_for(field):
    def answer(logprobs, **options):
        one = make_sequence(PROMPT, 40, **{"temperature": 1.0} | options)
        one.params = replace(one.params, logprobs=logprobs)
        generate(backend, [one])
        return one.tokens

    backend = backend_for("cpu")
    options = {field: EFFECTIVE_VALUES[field]}
    assert answer(None, **options) == answer(0, **options)
    assert answer(None, **options) != answer(None)
