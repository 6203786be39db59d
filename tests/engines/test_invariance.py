"""On the CPU a row has the same bits whatever runs beside it."""

from functools import cache
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from support.engines import backend_for, generate, make_sequence, prompt_tree
from support.models.adapters import save_loras
from support.models.decoders import save_model
from support.workers import choices, request, worker_for
from warmbatch_worker.request import Constraint

DENSE = ["llama-wide", "mistral", "qwen3", "gemma2", "phi3", "gpt2", "gpt_neox", "olmo3", "glm4"]
MIXTURES = ["qwen2-moe", "gpt-oss", "llama4"]
PROMPTS = prompt_tree()
backend = cache(backend_for)


def row(index):
    return make_sequence(PROMPTS[index], 8, seed=index, temperature=index % 2 * 0.9, top_p=0.9, repetition_penalty=1.1)


@cache
def alone(kind, variant, dtype, index):
    generate(backend(kind, variant, dtype), [one := row(index)])
    return one.tokens, one.scores


@pytest.mark.parametrize(
    ("kind", "variant", "dtype"),
    [
        *product(["cpu"], [*DENSE, *MIXTURES], [torch.float32, torch.bfloat16]),
        *product(["int8"], ["llama-wide", "gpt2", "qwen2-moe"], [torch.bfloat16]),
    ],
    ids=str,
)
@settings(max_examples=8)
@given(
    indices=st.lists(st.integers(0, len(PROMPTS) - 1), min_size=3, max_size=14),
    blocks=st.sampled_from([64, 7, 5]),
    max_sequences=st.sampled_from([32, 5, 2]),
    budget=st.sampled_from([600, 64, 37, 7]),
)
def test_scores_are_bit_identical_in_any_batch(kind, variant, dtype, indices, blocks, max_sequences, budget):
    sequences = [row(index) for index in indices]
    generate(backend(kind, variant, dtype), sequences, blocks, max_sequences, budget)
    assert [(one.tokens, one.scores) for one in sequences] == [alone(kind, variant, dtype, index) for index in indices]


@pytest.fixture(scope="module")
def featured(tmp_path_factory):
    """Workers with adapters per row and an FP8 cache: a plain one, and one that is cramped and guesses ahead."""
    folder = tmp_path_factory.mktemp("featured")
    same = {"adapter": save_loras(folder), "kv_cache_dtype": "fp8"}
    cramped = {"max_num_seqs": 5, "max_num_batched_tokens": 37, "speculate": "ngram", "threads": 1}
    model, threads = save_model(folder / "model"), torch.get_num_threads()
    workers = worker_for(model, **same, **cramped), worker_for(model, max_num_seqs=32, threads=threads, **same)
    workers[0].engine.backend.allocate(7)
    workers[0].engine.reset()
    return workers


@settings(max_examples=15)
@given(
    rows=st.lists(
        st.tuples(
            st.integers(0, len(PROMPTS) - 1),
            st.sampled_from(["", "all", "some", "tall"]),
            st.sampled_from([{}, {"temperature": 0.9, "top_k": 40, "top_p": 0.9}, {"presence_penalty": 0.5}]),
            st.sampled_from([None, Constraint("regex", "(ab|c[0-9]){9}")]),
        ),
        min_size=3,
        max_size=12,
    )
)
def test_every_feature_keeps_a_rows_bits(featured, rows):
    asked = [
        replace(request(PROMPTS[index], 12, seed=index, logprobs=2, adapter=adapter, **sampling), constraint=constraint)
        for index, adapter, sampling, constraint in rows
    ]
    cramped, plain = featured
    each_alone = [plain.engine.reset() or choices(plain, [one])[0] for one in asked]
    assert choices(plain, asked) == choices(cramped, asked) == each_alone


def test_each_distinct_prompt_token_is_computed_once():
    sequences = [make_sequence(prompt, 3, seed=seed) for prompt in PROMPTS for seed in range(3)]
    generate(backend("cpu"), sequences, budget=40)
    distinct = {tuple(prompt[:end]) for prompt in PROMPTS for end in range(1, len(prompt) + 1)}
    assert sum(one.prompt_computed for one in sequences) == len(distinct)
