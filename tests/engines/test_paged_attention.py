"""The CPU's attention against torch, over contexts of several segments."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from warmbatch_worker.engines.planned.backend import AttentionParams, CacheShape
from warmbatch_worker.engines.planned.cpu.arithmetic import Arithmetic, as_tensor
from warmbatch_worker.engines.planned.cpu.kernels.attention import SEGMENT_SIZE
from warmbatch_worker.engines.planned.cpu.paged import PagedAttention
from warmbatch_worker.engines.planned.layout import StepLayout
from warmbatch_worker.engines.planned.step import BLOCK_SIZE, Span, Step
from warmbatch_worker.engines.planned.windows import LayerGroups, Window

pytestmark = pytest.mark.main_environment_only

HEADS = 2
HEAD_SIZE = 24
LENGTH = 2 * SEGMENT_SIZE + 70
BLOCKS = LENGTH // BLOCK_SIZE + 1


def attended(qkv, chunk, window, params, arithmetic):
    """The first sequence's results. A second one, which is half as far along, is in the same steps."""
    shape = CacheShape(layers=1, heads=HEADS, kv_heads=1, head_size=HEAD_SIZE)
    attention = PagedAttention(shape, LayerGroups.of((window,)), arithmetic)
    attention.allocate(2 * BLOCKS)
    results = []
    for start in range(0, LENGTH, chunk):
        rows = qkv[start : start + chunk]
        other = Span(start // 2, 1, list(range(BLOCKS, 2 * BLOCKS)))
        step = Step(spans=[Span(start, len(rows), list(range(BLOCKS))), other])
        attention.begin(step, StepLayout.of(step, BLOCK_SIZE))
        out = attention(0, torch.cat([rows, qkv[:1]]).numpy(), params)
        results.append(as_tensor(out)[:-1, : HEADS * HEAD_SIZE].to(torch.float64))
    return torch.cat(results)


def exact(qkv, window, params):
    *queries, keys, values = qkv.double().split(HEAD_SIZE, 1)
    scores = torch.stack(queries) @ keys.T * params.scale
    if params.softcap:
        scores = (scores / params.softcap).tanh() * params.softcap
    positions = torch.arange(LENGTH)
    is_seen = (window.oldest_seen(positions)[:, None] <= positions) & (positions <= positions[:, None])
    scores = scores.masked_fill(~is_seen, -np.inf)
    if params.sinks is not None:
        scores = torch.cat([scores, params.sinks.view(-1, 1, 1).expand(-1, LENGTH, 1)], 2)
    return (scores.softmax(2)[..., :LENGTH] @ values).transpose(0, 1).flatten(1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.bfloat16, 0.03)], ids=str)
@settings(max_examples=12)
@given(
    window=st.sampled_from([Window(), Window(40), Window(SEGMENT_SIZE + 9), Window(600, is_chunked=True)]),
    softcap=st.sampled_from([0.0, 5.0]),
    has_sinks=st.booleans(),
    trend=st.sampled_from([-300, 0, 8, 300]),
    chunk=st.sampled_from([1, 37, SEGMENT_SIZE]),
    threads=st.integers(1, 3),
)
def test_long_contexts(dtype, tolerance, window, softcap, has_sinks, trend, chunk, threads):
    torch.manual_seed(0)
    qkv = torch.randn(LENGTH, HEADS + 2, HEAD_SIZE)
    qkv[:, :HEADS, 0] = 1
    qkv[:, HEADS, 0] = torch.linspace(0, trend, LENGTH)  # So each segment's scores are far above or below the last's.
    qkv = qkv.flatten(1).to(dtype).float()
    params = AttentionParams(0.5, softcap, torch.tensor([1.0, 4.0]) if has_sinks else None)
    whole = attended(qkv, LENGTH, window, params, Arithmetic.of(dtype, 1))
    np.testing.assert_allclose(whole, exact(qkv, window, params), atol=tolerance)
    assert torch.equal(attended(qkv, chunk, window, params, Arithmetic.of(dtype, threads)), whole)
