"""The stand-in's "hpu" device: its memory, its meter, and what it refuses."""

import copy

import pytest
import torch
from habana_frameworks import card
from habana_frameworks.torch import hpu as hthpu
from habana_frameworks.torch.hpu.metrics import metric_global

GIB = 2**30


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="hpu")


@pytest.fixture(params=["cpu", "meta"])
def either_backing(request):
    with card.use(backing=request.param):
        yield


def test_a_module_gives_on_the_card_what_it_gives_on_the_host():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0).eval()
    states = torch.randn(3, 2, 8)
    moved = copy.deepcopy(copy.deepcopy(layer).to("hpu"))
    with torch.inference_mode():
        result = moved(states.to("hpu"))
    assert (type(result), result.device.type) == (torch.Tensor, "hpu")
    torch.testing.assert_close(result.cpu(), layer(states))
    with pytest.raises(TypeError, match="hpu"):
        result.numpy()


def test_a_write_through_a_view_reaches_its_base():
    base = torch.zeros(2, 3, device="hpu")
    base.T[1] += torch.arange(2, device="hpu") + 1
    base[0, 2:] = torch.tensor([7.0])
    torch.add(base[1, 1:2], 3, out=base[1, :1])
    assert base.tolist() == [[0, 1, 7], [5, 2, 0]]
    assert ones(1).view(torch.int32).item() == 0x3F800000


def test_an_fp8_cache_can_be_written_and_read_by_index():
    cache = torch.zeros(3, dtype=torch.float8_e4m3fn, device="hpu")
    slots, keys = torch.tensor([2], device="hpu"), ones(1).to(cache.dtype)
    assert cache.index_copy(0, slots - 1, keys).float().tolist() == [0, 1, 0]
    assert cache.index_copy_(0, slots, keys).index_select(0, slots).float().tolist() == [1]


def test_memory_is_counted_by_storage_until_its_last_view_goes(either_backing):
    start = hthpu.memory_stats()["InUse"]
    hthpu.reset_peak_memory_stats()
    row = (ones(1000, 100) * 2)[0]
    assert hthpu.memory_stats()["InUse"] - start == 400_000
    del row
    assert (hthpu.memory_stats()["InUse"] - start, hthpu.memory_stats()["MaxInUse"] - start) == (0, 800_000)


@pytest.mark.parametrize(("kind", "fits"), [("GAUDI2", 94), ("GAUDI3", 126)])
def test_past_the_cards_memory_an_allocation_fails(kind, fits):
    with card.use(kind=kind, backing="meta"):
        held = torch.empty(fits * GIB, dtype=torch.uint8, device="hpu")
        with pytest.raises(RuntimeError, match="Allocation failed"):
            ones(GIB, dtype=torch.uint8)
        del held
        assert (ones(GIB, dtype=torch.uint8).device.type, hthpu.get_device_name()) == ("hpu", kind)


def test_on_meta_backing_small_tensors_have_values_and_large_ones_read_as_zeros():
    with card.use(kind="GAUDI2", backing="meta"):
        head = torch.nn.Linear(4096, 128256, bias=False, device="meta").to("hpu")
        position = torch.tensor([5, 6], device="hpu") + 1
        tokens = head(ones(2, 4096)).argmax(-1)
        assert (position.tolist(), (tokens + position).tolist()) == ([6, 7], [6, 7])


@pytest.mark.parametrize(
    ("work", "read", "written"),
    [
        (lambda table, rows, part: table.T[1:].unsqueeze(0), 0, 0),
        (lambda table, rows, part: table + table[0], 4000 + 40, 4000),
        (lambda table, rows, part: table[0].expand(100, 10).neg(), 40, 4000),
        (lambda table, rows, part: table.mul_(2), 4000, 4000),
        (lambda table, rows, part: table.zero_(), 0, 4000),
        (lambda table, rows, part: table[rows], 120 + 24, 120),
        (lambda table, rows, part: table.index_select(0, rows), 120 + 24, 120),
        (lambda table, rows, part: table.index_copy_(0, rows, part), 120 + 24, 120),
        (lambda table, rows, part: table.index_put_((rows,), part[0], accumulate=True), 120 + 24 + 40, 120),
        (lambda table, rows, part: table.index_copy(0, rows, part), 4000 + 120 + 24, 4000),
    ],
)
def test_an_operation_counts_the_bytes_that_it_touches(either_backing, work, read, written):
    table, rows, part = ones(100, 10), torch.tensor([1, 2, 3], device="hpu"), ones(3, 10)
    with card.count() as counts:
        work(table, rows, part)
    assert (counts.bytes_read, counts.bytes_written) == (read, written)


def test_a_product_counts_its_arithmetic_and_reads_a_broadcast_operand_once(either_backing):
    queries, keys = ones(2, 4, 3, 8), ones(2, 1, 5, 8)
    heard = []
    with card.count(lambda name, reads, writes: heard.append((name, [read.size for read in reads]))) as counts:
        for _ in range(2):
            queries @ keys.mT
    assert (counts.operations, counts.matrix_flops) == ({"matmul": 2}, 2 * 2 * (2 * 4 * 3 * 5) * 8)
    assert (counts.times_read([keys]), counts.bytes_read_from([keys, keys[0]])) == (2, 2 * keys.nbytes)
    assert heard == [("matmul", [queries.nbytes, keys.nbytes])] * 2


def test_each_look_at_a_value_is_a_sync(either_backing):
    with card.count() as counts:
        values = torch.arange(10).to("hpu")
        assert (values.tolist()[3], values[4].item(), bool(values.any()), len(values.nonzero())) == (3, 4, True, 9)
    assert (counts.host_syncs, counts.bytes_from_host, counts.bytes_to_host) == (4, 80, 80 + 8 + 1)


def test_eager_mode_refuses_a_tensor_of_the_host_which_lazy_mode_uploads():
    on_card, on_host = ones(3), torch.ones(3)
    with card.count() as counts:
        assert (on_card + on_host).device.type == "hpu"
    assert counts.bytes_from_host == 12
    with card.use(lazy=False):
        assert (on_card[torch.tensor([0])] + on_host[0]).tolist() == [2]
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the HPU device"):
            on_card + on_host


def test_no_mode_takes_a_tensor_of_the_host_in_a_list_or_as_a_target():
    with pytest.raises(RuntimeError, match="non-HPU tensor"):
        torch.cat([ones(3), torch.ones(3)])
    with pytest.raises(RuntimeError, match="non-HPU tensor"):
        torch.ones(3).add_(ones(3))


def test_an_operator_without_a_kernel_falls_back_to_the_cpu():
    def fallbacks():
        return dict(metric_global("cpu_fallback").stats())["TotalNumber"]

    before, rows = fallbacks(), torch.tensor([0, 0], device="hpu")
    with card.count() as counts:
        assert ones(2).index_add_(0, rows, ones(2)).tolist() == [3, 1]
        assert not counts.cpu_fallbacks
        with card.use(lazy=False):
            assert ones(2).index_add_(0, rows, ones(2)).tolist() == [3, 1]
        assert ones(2).histc(2, 0, 1).tolist() == [0, 2]
    assert (counts.cpu_fallbacks, fallbacks() - before) == ({"index_add_": 1, "histc": 1}, 2)


def test_the_card_has_no_float64_and_in_lazy_mode_no_int64():
    large = torch.tensor([2**16], device="hpu")
    assert ((large * large).item(), (ones(1, dtype=torch.float64) + 1e-10).item()) == (0, 1)
    with pytest.raises(RuntimeError, match="exceeds Int range"):
        torch.tensor([2**31], device="hpu")
    with card.use(lazy=False):
        assert (large * large).item() == 2**32


def test_on_meta_backing_one_rank_stands_for_eight():
    import habana_frameworks.torch.distributed.hccl  # noqa: F401

    with card.use(kind="GAUDI2", count=8, backing="meta"), card.count() as counts:
        torch.distributed.init_process_group("hccl", rank=0, world_size=8, store=torch.distributed.HashStore())
        try:
            torch.distributed.all_reduce(ones(256, 8192))
            torch.distributed.all_gather_single(ones(8, 4), ones(1, 4))
            with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
                torch.distributed.all_reduce(torch.ones(1))
        finally:
            torch.distributed.destroy_process_group()
        assert (hthpu.device_count(), counts.collective_bytes) == (8, 256 * 8192 * 4 + 128)
