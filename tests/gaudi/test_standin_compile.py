"""The stand-in's `hpu_backend`."""

import pytest
import torch
from habana_frameworks import card
from habana_frameworks.torch.hpex.kernels import FusedSDPA


@pytest.fixture(autouse=True)
def in_eager_mode():
    with card.use(lazy=False), torch.inference_mode():
        yield
    torch._dynamo.reset()


def compiled(function, dynamic=False, **options):
    return torch.compile(function, backend="hpu_backend", dynamic=dynamic, fullgraph=True, options=options or None)


def write_then_read(cache, slots, keys):
    cache.index_copy_(0, slots, keys)
    return cache.view(-1, 2, 4).index_select(0, slots // 2).sum()


def write_through_a_view(cache, slots, keys):
    cache.view(-1, 2, 2).index_copy_(0, slots, keys.view(-1, 2, 2))
    return keys.sum()


def write_then_index(cache, slots, keys):
    cache.index_copy_(0, slots, keys)
    return cache[slots].sum()


def assign(cache, slots, keys):
    cache[slots] = keys
    return keys.sum()


@pytest.mark.parametrize(
    ("step", "is_in_place"),
    [(write_then_read, True), (write_through_a_view, False), (write_then_index, False), (assign, False)],
)
def test_a_cache_write_stays_in_place_only_in_the_form_that_the_bridge_matches(step, is_in_place):
    cache, keys = torch.zeros(100, 4, device="hpu"), torch.ones(1, 4, device="hpu")
    with card.count() as counts:
        assert compiled(step)(cache, torch.tensor([7], device="hpu"), keys).item() == 4
    expected = (0, keys.nbytes) if is_in_place else (1, cache.nbytes)
    assert (counts.copied_inputs, counts.bytes_written_to([cache])) == expected
    assert cache.sum(1).nonzero().tolist() == [[7]]


def test_one_dynamic_graph_needs_a_recipe_for_each_shape(calls):
    torch._dynamo.utils.counters.clear()
    double = compiled(lambda x: x * 2, dynamic=True)
    assert [double(torch.ones(size, device="hpu")).sum().item() for size in (2, 3, 2, 4)] == [4, 6, 4, 8]
    assert (torch._dynamo.utils.counters["stats"]["unique_graphs"], [call["call"] for call in calls]) == (
        1,
        ["graph"] * 3,
    )


@pytest.mark.parametrize(("is_static", "eager"), [(True, {}), (False, {"sdpa_recomp_fwd": 1})])
def test_with_dynamic_shapes_fused_attention_leaves_the_graph_unless_recipes_are_static(is_static, eager):
    attend = compiled(lambda q: FusedSDPA.apply(q, q, q), dynamic=True, force_static_compile=is_static)
    with card.count() as counts:
        attend(torch.ones(2, 3, 4, 8, device="hpu"))
    assert counts.eager_fallbacks == eager


def test_index_add_leaves_the_graph_and_then_the_card():
    def add(total, rows):
        return total.index_add(0, rows, total)

    inputs = torch.ones(2, device="hpu"), torch.tensor([0, 0], device="hpu")
    with card.count() as counts:
        assert compiled(add)(*inputs).tolist() == [3, 1]
    assert counts.eager_fallbacks == counts.cpu_fallbacks == {"index_add": 1}
    with pytest.raises(Exception, match="Eager fallback in nodes"):
        compiled(add, use_eager_fallback=False)(*inputs)


def test_a_compiled_product_copies_no_broadcast_operand():
    with card.count() as counts:
        compiled(lambda a, b: a @ b.mT)(torch.ones(2, 4, 3, 8, device="hpu"), torch.ones(2, 1, 5, 8, device="hpu"))
    assert counts.operations == {"fill_": 2, "matmul": 1}


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="keep_mutations does not exist"):
        compiled(torch.neg, keep_mutations=True)(torch.ones(1, device="hpu"))
