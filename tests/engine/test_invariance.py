"""On the CPU a row has the same bits whatever runs beside it."""

import os
import platform
import subprocess
import sys
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.engines import backend_for, generate, prompt_tree, sample

PROMPTS = prompt_tree()
backend = cache(backend_for)


def row(index):
    return sample(PROMPTS[index], 8, seed=index, temperature=index % 2 * 0.9, top_p=0.9, repetition_penalty=1.1)


@cache
def alone(variant, dtype, index):
    generate(backend("cpu", variant, dtype), [one := row(index)])
    return one.tokens, one.scores


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "variant", ["llama-wide", "mistral", "qwen3", "gemma2", "phi3", "gpt2", "gpt_neox", "qwen2-moe"]
)
@settings(max_examples=8)
@given(
    indices=st.lists(st.integers(0, len(PROMPTS) - 1), min_size=3, max_size=14),
    blocks=st.sampled_from([64, 7, 5]),
    sequences=st.sampled_from([32, 5, 2]),
    budget=st.sampled_from([600, 64, 37, 7]),
)
def test_scores_are_bit_identical_in_any_batch(variant, dtype, indices, blocks, sequences, budget):
    samples = [row(index) for index in indices]
    generate(backend("cpu", variant, dtype), samples, blocks, sequences, budget)
    assert [(one.tokens, one.scores) for one in samples] == [alone(variant, dtype, index) for index in indices]


def test_each_distinct_prompt_token_is_computed_once():
    samples = [sample(prompt, 3, seed=seed) for prompt in PROMPTS for seed in range(3)]
    generate(backend("cpu"), samples, budget=40)
    distinct = {tuple(prompt[:end]) for prompt in PROMPTS for end in range(1, len(prompt) + 1)}
    assert sum(one.prompt_computed for one in samples) == len(distinct)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86 instruction sets")
@pytest.mark.parametrize(("features", "threads"), [("+avx,+avx2,+fma", "default"), ("", "workqueue")])
def test_the_kernels_hold_on_lesser_processors_and_without_openmp(features, threads, request):
    if features and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this processor has no AVX2")
    chosen = "(bit_identical and (llama or gemma2)) or (cpu and (llama or gemma2 or distribution))"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-k", chosen, "tests/engine"]
    environment = os.environ | {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_THREADING_LAYER": threads,
    }
    done = subprocess.run(command, env=environment, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
