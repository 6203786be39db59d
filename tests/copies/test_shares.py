"""Which copy gets which rows, and which cards."""

import os
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmbatch.jobs.runner.parts import ShardPart
from warmbatch.local.copies.reports import combined
from warmbatch.local.copies.shares import ShardLeft, Shares
from warmbatch.local.workers.worker import WorkerReport
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.errors import Refused
from warmbatch_worker.profile import DeviceCounts, DeviceMemory, SelfCheck, WorkerProfile
from warmbatch_worker.startup.copies import Devices, place_copies


def rows_of(given, sizes):
    """Return the numbers, through the whole job, of a shard's or a part's rows."""
    if isinstance(given, ShardPart):
        return [sum(sizes[: given.shard]) + at for at in range(given.start, given.stop)]
    return [sum(sizes[:given]) + at for at in range(sizes[given])]


def shares_for(sizes, copies, batch_rows, suspects=()):
    left = [ShardLeft(shard, rows, is_suspect=shard in suspects) for shard, rows in enumerate(sizes)]
    shares = Shares(left, copies, batch_rows)
    return [shares.of(copy) for copy in range(copies)]


@given(
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=8),
    suspects=st.sets(st.integers(0, 7)),
    copies=st.integers(2, 5),
    batch_rows=st.integers(1, 30),
    random=st.randoms(),
)
def test_every_row_is_handed_out_once_whoever_asks_first(sizes, suspects, copies, batch_rows, random):
    asking = shares_for(sizes, copies, batch_rows, suspects)
    handed = []
    while asking:
        copy = random.choice(asking)
        if (each := next(copy, None)) is None:
            asking.remove(copy)
        else:
            handed.append(each)
    assert sorted(row for each in handed for row in rows_of(each, sizes)) == list(range(sum(sizes)))
    assert not suspects & {each.shard for each in handed if isinstance(each, ShardPart)}


def test_one_shard_keeps_eight_copies_busy_even_if_one_asks_first():
    taken = [[row for each in copy for row in rows_of(each, [1000])] for copy in shares_for([1000], 8, 256)]
    assert taken == [list(range(start, start + 125)) for start in range(0, 1000, 125)]


def test_a_fast_copy_takes_long_stretches_from_a_slow_one():
    sizes = [1000] * 40
    fast, slow = shares_for(sizes, 2, 256)
    owners = {}
    for copy in [fast, fast, fast, slow] * 40:
        if (each := next(copy, None)) is not None:
            owners |= dict.fromkeys(rows_of(each, sizes), copy)
    assert Counter(owners.values())[fast] > 28_000
    assert sum(owners[row] is not owners[after] for row, after in pairwise(range(40_000))) < 10


CUDA, MODULES = "CUDA_VISIBLE_DEVICES", "HABANA_VISIBLE_MODULES"


@pytest.mark.parametrize(
    ("device", "environment", "each", "expected"),
    [
        ("cuda", {}, 1, [{CUDA: "0"}, {CUDA: "1"}]),
        ("cuda", {CUDA: "7, 5,GPU-a,GPU-b"}, 2, [{CUDA: "7,5"}, {CUDA: "GPU-a,GPU-b"}]),
        ("hpu", {}, 1, [{}, {}]),
        ("hpu", {}, 2, [{MODULES: "0,1"}, {MODULES: "2,3"}]),
        ("hpu", {MODULES: "4,5,6,7"}, 2, [{MODULES: "4,5"}, {MODULES: "6,7"}]),
        ("hpu", {MODULES: "4,5,6,7"}, 1, [{MODULES: "4", "HLS_MODULE_ID": "4"}, {MODULES: "5", "HLS_MODULE_ID": "5"}]),
        ("cpu", {CUDA: ""}, 4, [{}, {}]),
    ],
    ids=str,
)
def test_each_copy_gets_its_own_of_the_visible_cards(monkeypatch, device, environment, each, expected):
    monkeypatch.setattr(os, "environ", environment)
    assert place_copies(WorkerSettings(separate_copies=2, tensor_parallel=each), Devices(device, 4)) == expected


@pytest.mark.parametrize(
    ("device", "options", "said"),
    [
        ("cuda", {"separate_copies": 4}, f"--data-parallel 4 needs 4 cards, but this process sees 3 with {CUDA}=1,2,3"),
        ("cuda", {"separate_copies": 2, "tensor_parallel": 2}, "2 with --tensor-parallel 2 needs 4 cards"),
        ("cpu", {"separate_copies": 4}, "needs 4 cores, but this process sees 3; ask for fewer"),
        ("cpu", {"separate_copies": 2, "engine": "vllm"}, "On a CPU, vLLM .* leave out --data-parallel"),
    ],
)
def test_too_few_devices_are_refused(monkeypatch, device, options, said):
    monkeypatch.setattr(os, "environ", {CUDA: "1,2,3"})
    with pytest.raises(Refused, match=said):
        place_copies(WorkerSettings(**options), Devices(device, 3))


def test_the_statistics_hide_no_copys_trouble():
    def report(seconds, difference, peak, counts):
        check = SelfCheck(10, difference, 1.0)
        profile = WorkerProfile("m", "1", "e", "d", "card", {"all": seconds}, self_check=check, device_counts=counts)
        return WorkerReport(profile, DeviceMemory(1, peak, 1, 9), padded_share=peak / 8, is_out_of_tokens=False)

    both = combined([report(9, 0.1, 2, DeviceCounts(1, {"sort": 2})), report(5, 0.4, 6, DeviceCounts(2, {"sort": 3}))])
    profile = both.profile
    assert (profile.device, profile.startup, profile.self_check.difference) == ("card, 2 copies", {"all": 9}, 0.4)
    assert (profile.device_counts, both.memory.peak, both.padded_share) == (DeviceCounts(3, {"sort": 5}), 6, 0.5)
