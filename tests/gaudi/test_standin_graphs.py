"""The stand-in's lazy mode and HPU graphs, whose habits are those of the bridge."""

from types import SimpleNamespace

import pytest
import torch
from habana_frameworks import card
from habana_frameworks.card import recipes
from habana_frameworks.torch import core as htcore
from habana_frameworks.torch import hpu as hthpu

either_cache = pytest.mark.parametrize("disable_tensor_cache", [False, True])


def on_card(*values):
    return torch.tensor(values, dtype=torch.float32, device="hpu")


def graphed(forward, **options):
    return hthpu.wrap_in_hpu_graph(SimpleNamespace(forward=forward), **options)


@either_cache
def test_a_replay_takes_new_inputs_and_weights_but_no_new_value_of_the_host(disable_tensor_cache):
    weight, host = on_card(10), SimpleNamespace(number=1, tensor=torch.ones(1))
    module = graphed(
        lambda x: [x * weight + host.number + host.tensor + x.item()], disable_tensor_cache=disable_tensor_cache
    )
    first = module.forward(on_card(1))
    assert first[0].item() == 10 + 1 + 1 + 1
    host.number += 100
    host.tensor += 100
    weight *= 2
    assert module.forward(on_card(2)) is first
    assert first[0].item() == 40 + 1 + 1 + 1


@pytest.mark.parametrize(("disable_tensor_cache", "expected"), [(False, [6, 5]), (True, [2, 6])])
def test_with_the_tensor_cache_a_replay_writes_into_the_first_calls_input(disable_tensor_cache, expected):
    module = graphed(lambda cache: cache.add_(1).sum(), disable_tensor_cache=disable_tensor_cache)
    caches = on_card(1), on_card(5)
    assert [module.forward(cache).item() for cache in caches] == [2, 6]
    assert [cache.item() for cache in caches] == expected


def test_a_view_and_an_object_each_need_a_graph_of_their_own():
    module = graphed(lambda x, extra=None: x + 1)
    row, same, other = on_card(1, 2, 3), object(), object()
    for arguments, is_new in [
        ([on_card(1)], True),
        ([on_card(2)], False),
        ([row[:1]], True),
        ([row[1:2]], True),
        ([on_card(4, 5, 6)[1:2]], False),
        ([row, same], True),
        ([row, same], False),
        ([row, other], True),
    ]:
        expected = arguments[0].cpu() + 1
        with card.count() as counts:
            result = module.forward(*arguments)
        assert (result.tolist(), counts.captures) == (expected.tolist(), is_new)


def test_past_max_graphs_or_when_bypassed_python_runs():
    lengths = []
    module = graphed(lambda x: lengths.append(len(x)), max_graphs=1)
    for tensor in (on_card(1), on_card(1), on_card(1, 2), on_card(1, 2)):
        module.forward(tensor)
    module.forward(on_card(1), bypass_hpu_graphs=True)
    assert lengths == [1, 2, 2, 1]


@pytest.mark.parametrize(("disable_tensor_cache", "held", "working"), [(False, 1 + 5, 1), (True, 1, 2)])
def test_the_tensor_cache_holds_the_inputs_and_what_is_alive_at_each_step(disable_tensor_cache, held, working):
    def layers(states):
        for _ in range(5):
            states = states.neg().neg()
            htcore.mark_step()
        return states

    size = 2**28
    with card.use(kind="GAUDI2", backing="meta"):
        start, module = card.memory.in_use, graphed(layers, disable_tensor_cache=disable_tensor_cache)
        module.forward(torch.empty(size, dtype=torch.int8, device="hpu"))
        assert card.memory.in_use - start == held * size
        with card.count() as counts:
            module.forward(torch.empty(size, dtype=torch.int8, device="hpu"))
        assert (counts.peak_bytes - start, counts.operations["neg"]) == ((held + 1 + working) * size, 10)
        module.clear_cache()
        assert card.memory.in_use == start


def test_without_the_tensor_cache_a_changed_input_is_held_until_clear_inputs_frees_it():
    module = graphed(lambda cache: cache.add_(1).sum(), disable_tensor_cache=True)
    module.forward(first := on_card(1, 2))
    with card.count() as counts:
        module.forward(second := on_card(3, 4))
    assert (counts.times_read([first]), counts.times_read([second])) == (0, 2)
    before = card.memory.in_use
    module.clear_inputs()
    assert (before - card.memory.in_use, module.forward(second).item()) == (8, 11)
    with pytest.raises(RuntimeError, match="Neither storage attached"):
        first.sum()


def test_a_graph_cannot_hold_a_cpu_fallback():
    with pytest.raises(RuntimeError, match="cpu fallback is not supported during hpu graph capturing"):
        graphed(torch.histc).forward(on_card(1))


@pytest.mark.parametrize(
    ("work", "compilations"),
    [
        (lambda row, step: row * step, 1),
        (lambda row, step: row == step, 1),
        (lambda row, step: row.clamp(max=step), 3),
        (lambda row, step: row[:step].neg(), 3),
        (lambda row, step: row[step].neg(), 3),
        (lambda row, step: row.index_select(0, torch.tensor([step], device="hpu")), 1),
        (lambda row, step: (row.sum().item(), row.neg()), 2),
    ],
)
def test_in_lazy_mode_each_new_graph_between_steps_or_syncs_is_compiled(calls, work, compilations):
    row = on_card(1, 2, 3, 4)
    for step in (1, 2, 3, 1):
        work(row, step)
        htcore.mark_step()
    assert [call["call"] for call in calls] == ["graph"] * compilations


def test_a_recipe_on_disk_is_not_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setitem(recipes.environment, "PT_HPU_RECIPE_CACHE_CONFIG", f"{tmp_path},false,1")
    for expected in (1, 0):
        recipes.loaded.clear()
        with card.count() as counts:
            on_card(1).neg().item()
        assert (counts.compilations, sorted(path.suffix for path in tmp_path.iterdir())) == (
            expected,
            [".metadata", ".recipe"],
        )
