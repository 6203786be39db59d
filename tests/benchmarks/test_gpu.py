"""bench/gpu.py on a CPU: one whole tiny run, and what such a run does not reach."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench"
sys.path.append(str(BENCH))

from counting.models import MODELS  # noqa: E402
from gpu_timing.records import Note, Plan, Rates, StageTime, Timing  # noqa: E402
from gpu_timing.report import Report  # noqa: E402
from gpu_timing.roofline import Row, count_work, roofline  # noqa: E402
from gpu_timing.stages import Stage, run_stage  # noqa: E402

LLAMA = MODELS["llama-8b"]
DEVICE_TESTS = """
import pytest

@pytest.mark.device
def test_on_the_card():
    import warmbatch_worker

def test_elsewhere():
    raise AssertionError
"""


@pytest.fixture
def plan(tmp_path):
    return Plan(
        folder=str(tmp_path),
        model_folder="",
        is_tiny=True,
        seed=0,
        workloads=["mixed"],
        settings={},
        max_num_seqs=256,
        has_fp8_weights=False,
        has_fp8_cache=False,
        profile=None,
        tests=[],
        device="cpu",
    )


@pytest.mark.slow
def test_a_tiny_run_fills_the_table_and_shows_the_workers_warning(tmp_path):
    (tests := tmp_path / "test_some.py").write_text(DEVICE_TESTS)
    out = tmp_path / "results.json"
    flags = ["--tiny", "--seconds", "86400", "--skip", "vllm", "--tests", tests, "--out", out]
    small_cache = ["--set", "kv_cache_memory_bytes=262144"]
    done = subprocess.run(
        [sys.executable, BENCH / "gpu.py", *flags, *small_cache],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr

    table = [line.strip("|").split("|") for line in done.stdout.splitlines() if line.startswith("| ")]
    cells = {label.strip(" *"): [cell.strip() for cell in cells] for label, *cells in table}
    assert cells[""] == ["mixed", "fewshot", "samples", "documents", "classify"]
    assert {"Share of the roofline", "Against transformers"} < cells.keys()
    assert all(all(row) for row in cells.values())
    assert "**Warning, warmbatch:** The KV cache holds" in done.stdout

    results = json.loads(out.read_text())
    assert [timing["outcome"] for timing in results["timings"] if timing["size"] == "full"] == ["finished"] * 10
    assert list(results["device_tests"].values()) == ["passed"]


def test_a_stage_that_hangs_or_dies_is_reported(plan, tmp_path, monkeypatch):
    (tmp_path / "hanging.py").write_text("import signal\ndef run(plan): signal.pause()")
    (tmp_path / "dying.py").write_text("import os\ndef run(plan): os._exit(7)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    run_stage(Stage(name="first", module="hanging"), plan, seconds=0.5)
    run_stage(Stage(name="second", module="dying"), plan, seconds=86400)
    records = plan.reports()
    assert [each.is_cut_off for each in records if isinstance(each, StageTime)] == [True, False]
    assert Note(stage="second", level="failure", text="Its process ended with status 7.") in records


@pytest.mark.parametrize(
    ("theirs", "ratio"),
    [
        ({"once": ("finished", 6.0), "full": ("finished", 20.0)}, "**2.00x**"),
        ({"once": ("finished", 6.0), "full": ("cut off", 20.0)}, "**3.00x** on 10 rows"),
        ({"once": ("cut off", 8.0)}, "**over 4.00x** on 10 rows"),
        ({"once": ("failed", None)}, ""),
    ],
)
def test_a_slow_baseline_is_compared_on_the_same_rows(plan, theirs, ratio):
    engines = {"warmbatch": {"once": ("finished", 2.0), "full": ("finished", 10.0)}, "vLLM": theirs}
    rows = {"once": 10, "full": 100}
    timings = [
        Timing(engine=engine, workload="mixed", size=size, rows=rows[size], outcome=outcome, seconds=seconds)
        for engine, sizes in engines.items()
        for size, (outcome, seconds) in sizes.items()
    ]
    text = Report(plan, timings, list(engines)).markdown().replace("\N{MULTIPLICATION SIGN}", "x")
    assert f"| **Against vLLM** | {ratio} |" in text.splitlines()


def test_the_roofline_counts_a_shared_prefix_once_and_each_samples_answer():
    rows = [Row([1, 2, 3, 4], samples=2, drawn=3), Row([1, 2, 5], samples=1, drawn=2)]
    work = count_work("two rows", rows, LLAMA, max_num_seqs=2, prompt_tokens=7)
    # The positions that each computed token attends to, by whether anything is drawn from it.
    silent = [1, 2, 3]
    drawing = [4, 5, 6, 5, 6, 3, 4]
    keys_and_values = 2 * 4096 * 1024
    assert work.distinct_tokens == 5
    assert work.head_flops == 2 * len(drawing) * LLAMA.head_values
    assert work.attention_flops == 4 * 4096 * (31 * sum(silent) + 32 * sum(drawing))
    layer = LLAMA.layer_values // 32
    assert work.layer_flops == 2 * (len(silent) * (31 * layer + keys_and_values) + len(drawing) * 32 * layer)
    assert work.steps == 4  # Eight draws, two at a time.
    assert work.cache_reads == 4 * 2 + 2 + 1  # The first prompt twice, its samples' first tokens, and the 5.

    rates = Rates(bandwidth=3e12, flops=8e14, fp8_flops=None)
    bound = roofline(work, LLAMA, rates, fp8_weights=False, fp8_cache=False)
    assert 0.97 < bound.seconds / (4 * LLAMA.necessary_bytes(0, "bfloat16") / 3e12) < 1
