"""What the self-check measures on a real model: with nothing wrong, and with each of some planted faults.

    python bench self_check [MODEL]

The planned engine runs on the CPU with the torch back end, which is the one that CUDA has. It takes a few minutes.
"""

import sys
import tempfile
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from unittest import mock

import torch

from warmbatch.models.resolve import warm_up
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.config import rules
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.base import Device
from warmbatch_worker.devices.cpu import Cpu
from warmbatch_worker.engines.planned.hf_model import HfModel
from warmbatch_worker.selfcheck.verdict import largest
from warmbatch_worker.startup import self_check

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support import faults

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
HONEST = [("float32", "auto"), ("bfloat16", "auto"), ("float16", "auto"), ("bfloat16", "fp8")]
FAULTS = {
    "stale cache": mock.patch.object(HfModel, "forward", faults.faulty_forward(faults.stale_cache)),
    "lost write": mock.patch.object(HfModel, "forward", faults.faulty_forward(faults.lost_write)),
    "stale input": mock.patch.object(HfModel, "forward", faults.faulty_forward(faults.stale_input())),
    "wrong mask": faults.wrong_mask(),
    "wrong position": mock.patch.object(HfModel, "forward", faults.faulty_forward(faults.wrong_position)),
}


def measure(name: str, dtype: str, cache: str) -> None:
    """Start a worker that accepts any difference, and print what it would have made of it by default."""
    settings = WorkerSettings(
        device="cpu", dtype=dtype, kv_cache_dtype=cache, max_model_len=512, max_num_seqs=8, self_check_tolerance=1e9
    )
    with tempfile.TemporaryDirectory() as store, mock.patch.object(self_check, "judge", wraps=self_check.judge) as spy:
        warm_up(WorkerOptions().find_models(MODEL), settings, DirectoryStore(Path(store)))
    resolved, found = spy.call_args.args
    default = replace(resolved, settings=replace(settings, self_check_tolerance=None))
    check = self_check.judge(default, found)
    noise = largest(found, attrgetter("noise"))
    print(f"| {name} | {dtype} | {cache} | {check.difference:.2g} | {noise:.2g} | {check.tolerance:.2g} |", flush=True)


def main() -> None:
    Cpu.planned_backend = Device.planned_backend
    Cpu.choose_dtype = lambda _, requested, __: getattr(torch, requested)
    rules.DEVICE_CONFLICTS = ()  # The CPU's own kernels have no float16.
    print("| Fault | Data type | Cache | Difference | Noise | Tolerance |")
    for dtype, cache in HONEST:
        measure("none", dtype, cache)
    for name, fault in FAULTS.items():
        with fault:
            measure(name, "bfloat16", "auto")


if __name__ == "__main__":
    main()
