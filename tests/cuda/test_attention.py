"""The attention kernel against the torch operations, over the steps that the real scheduler makes of prefix trees."""

import random

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from support.cuda import CARD, DEVICE, DTYPES, HAS_CARD
from support.prefix_trees import prompt_trees, steps_for
from warmbatch_worker.engines.planned.backend import AttentionParams, CacheShape
from warmbatch_worker.engines.planned.layout import PendingCopies, StepLayout
from warmbatch_worker.engines.planned.step import BLOCK_SIZE
from warmbatch_worker.engines.planned.torch_backend.attention import PagedCache
from warmbatch_worker.engines.planned.torch_backend.work_items import BlockMap, WorkItems
from warmbatch_worker.engines.planned.triton_backend.card import Card, TileSizes
from warmbatch_worker.engines.planned.triton_backend.inputs import StepInputs
from warmbatch_worker.engines.planned.triton_backend.kernels.attention import attend
from warmbatch_worker.engines.planned.triton_backend.kernels.cache import update_cache
from warmbatch_worker.engines.planned.windows import Window

BLOCKS = 64
TREES = prompt_trees() if HAS_CARD else prompt_trees(most=4, longest=140)
TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 0.15}
WITHOUT_FP8 = Card(capability=(8, 0), processors=CARD.processors, shared_memory=CARD.shared_memory)
SHAPES = [
    CacheShape(layers=1, heads=heads, kv_heads=kv_heads, head_size=size)
    for heads, kv_heads, size in [(2, 2, 16), (4, 1, 24), (3, 1, 8), *([(32, 8, 128), (8, 4, 256)] * HAS_CARD)]
]
PARAMS = [
    (AttentionParams(0.25), Window()),
    (AttentionParams(0.25), Window(5)),
    (AttentionParams(0.25, softcap=2.0), Window(70)),
    (AttentionParams(0.1), Window(BLOCK_SIZE)),
    (AttentionParams(0.25), Window(50, is_chunked=True)),
]


class Layer:
    """Attention alone. A token's query, key and value are random, but the same wherever it has the same prefix."""

    def __init__(self, shape, dtype, params, is_fp8=False, card=CARD):
        like = torch.zeros(0, dtype=dtype, device=DEVICE)
        self.shape, self.dtype, self.card = shape, dtype, card
        self.params, self.window = params
        self.cache = PagedCache(shape, BLOCKS, like, is_fp8)
        self.reference = PagedCache(shape, BLOCKS, like, is_fp8)
        self.sizes = TileSizes.on(card, shape, dtype, is_fp8)
        self.inputs = StepInputs(tokens=512, rows=16, context=512, tile_tokens=self.sizes.wide_tokens, device=DEVICE)

    def states(self, prefixes):
        size = self.shape.heads + 2 * self.shape.kv_heads, self.shape.head_size
        rows = [torch.randn(size, generator=torch.Generator().manual_seed(hash(each) % 2**32)) for each in prefixes]
        return torch.stack(rows).to(DEVICE, self.dtype).split([self.shape.heads, *[self.shape.kv_heads] * 2], 1)

    def by_kernel(self, step, prefixes):
        query, key, value = self.states(prefixes)
        self.inputs.upload(step)
        update_cache(self.cache.layers[0], key, value, self.inputs.parts, self.card)
        return attend(query, self.cache.layers[0], self.inputs.parts, self.params, self.window, self.sizes, self.card)

    def by_reference(self, step, prefixes):
        query, key, value = self.states(prefixes)
        layout = StepLayout.of(step, BLOCK_SIZE)
        copies = PendingCopies(layout, BLOCK_SIZE)
        parts = BlockMap(layout, self.window).work_items(copies)
        self.reference.write(0, on_device(layout.slots), key, value)
        out = self.reference.attend(0, query, [WorkItems(*map(on_device, each)) for each in parts], self.params)
        self.reference.copy(*on_device(copies.pairs()))
        return out


@pytest.fixture
def products_in_one_order(monkeypatch):
    """The interpreter's products are those of BLAS, which rounds a line by its place in the matrix. A card does not."""
    if not HAS_CARD:
        monkeypatch.setattr(np, "matmul", lambda *both, dtype: np.einsum("ik,kj", *(x.astype(dtype) for x in both)))


def on_device(array):
    return torch.from_numpy(array).to(DEVICE)


def assert_like_reference(layer, steps):
    tolerance = TOLERANCES[layer.dtype]
    for step, prefixes in steps:
        expected = layer.by_reference(step, prefixes)
        torch.testing.assert_close(layer.by_kernel(step, prefixes), expected, atol=tolerance, rtol=tolerance)
        assert torch.equal(layer.cache.layers[0], layer.reference.layers[0])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(phases=[Phase.generate], max_examples=40 if HAS_CARD else 5)
@given(
    prompts=TREES,
    shape=st.sampled_from(SHAPES),
    params=st.sampled_from(PARAMS),
    budget=st.sampled_from([67, 150, 512]),
)
def test_it_attends_as_the_reference_does(dtype, prompts, shape, params, budget):
    assert_like_reference(Layer(shape, dtype, params), steps_for(prompts, BLOCKS, budget=budget))


@pytest.mark.parametrize("card", [CARD, WITHOUT_FP8], ids=["as this card reads it", "read bit by bit"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_fp8_cache(dtype, card):
    prompts = [[1] * 70, [1] * 66 + [2] * 5, [3] * 4]
    assert_like_reference(Layer(SHAPES[1], dtype, PARAMS[0], is_fp8=True, card=card), steps_for(prompts, BLOCKS))


@pytest.mark.usefixtures("products_in_one_order")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(phases=[Phase.generate], max_examples=40 if HAS_CARD else 3)
@given(prompts=TREES, shape=st.sampled_from(SHAPES), params=st.sampled_from(PARAMS), seed=st.integers(0, 99))
def test_a_token_gets_the_same_bits_in_any_batch(dtype, prompts, shape, params, seed):
    def outputs(steps):
        layer = Layer(shape, dtype, params)
        return {
            prefix: out
            for step, prefixes in steps
            for prefix, out in zip(prefixes, layer.by_kernel(step, prefixes).cpu(), strict=True)
        }

    choices = random.Random(seed)
    together = outputs(steps_for(prompts, BLOCKS))
    prompt = choices.choice(prompts)
    # Alone and in other chunks, with the answer's first token as part of the prompt.
    alone = outputs(steps_for([[*prompt, 0]], BLOCKS, answer=2, budget=choices.randint(30, 90)))
    assert len(alone) == len(prompt) + 2
    assert all(torch.equal(out, together[prefix]) for prefix, out in alone.items())


def test_what_lies_beyond_a_row_in_its_block_is_not_read():
    layer = Layer(SHAPES[0], torch.float16, PARAMS[0])
    layer.cache.layers[0].fill_(torch.nan)
    for step, prefixes in steps_for([[1] * 70, [1] * 66 + [2] * 5], BLOCKS):
        assert layer.by_kernel(step, prefixes).isfinite().all()
