"""What every device does alike: it fits its threads to the container, and keeps tied weights tied."""

import os
import subprocess
import sys

import pytest
import torch

from support.models.decoders import tiny_model
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices import host
from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.weight_swap import check_same_tensors, swap_tensors


class Card(Device):
    name = "cpu"


@pytest.mark.parametrize(
    ("files", "options", "threads"),
    [
        ({"cpu.max": "1150000 100000"}, {}, 12),
        ({"cpu.max": "1200000 100000"}, {"tensor_parallel": 4}, 3),
        ({"cpu.max": "1200000 100000"}, {"tensor_parallel": 2, "separate_copies": 3}, 2),
        ({"cpu.max": "200000 100000"}, {"data_parallel": 8}, 1),
        ({"cpu.max": "200000 100000"}, {"threads": 5}, 5),
        ({"cpu.max": "max 100000"}, {"data_parallel": 8}, 10),
        ({"cpu/cpu.cfs_quota_us": "600000", "cpu/cpu.cfs_period_us": "100000"}, {}, 6),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, {}, 80),
    ],
    ids=str,
)
def test_a_cards_ranks_share_the_containers_cores(tmp_path, monkeypatch, files, options, threads):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    chosen = []
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(160), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 80)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    Card(WorkerSettings(**options), rank=0)
    assert chosen == [threads]


@pytest.mark.slow
def test_torch_keeps_its_threads_when_the_cpus_kernels_start():
    program = (
        "import torch; from warmbatch_worker.engines.planned.cpu.arithmetic import Arithmetic; "
        "torch.set_num_threads(1); Arithmetic.on_torchs_threads(torch.float32); print(torch.get_num_threads())"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"NUMBA_NUM_THREADS": "2"}) == b"1\n"
    )


def test_tied_embeddings_survive_a_move_that_makes_new_parameters_and_take_new_weights():
    plain, served, later = (tiny_model(tie_word_embeddings=True, seed=seed) for seed in (0, 0, 1))
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # As for a device with tensors of another kind.
    try:
        plain.to("cpu")
        Card(WorkerSettings(), rank=0).place(served)
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(False)
    assert plain.lm_head.weight is not plain.model.embed_tokens.weight
    assert served.lm_head.weight is served.model.embed_tokens.weight

    prompt = torch.tensor([[5, 9, 200]])
    expected = later(prompt).logits
    check_same_tensors(served, later)
    swap_tensors(served, later)
    assert torch.equal(served(prompt).logits, expected)
