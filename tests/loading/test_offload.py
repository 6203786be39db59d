"""Disk offload through the real accelerate."""

import os
import resource
import subprocess
import sys

import pytest
import torch

from support.batches import bodies, chat, completion, write_batch
from support.models.adapters import ROWS, save_adapter
from support.models.decoders import byte_level_tokenizer, tiny_model
from support.workers import prompt_of, request, stock_tokens, tokens, worker_for
from warmbatch_worker.config.settings import Fp8Settings, LoadingOptions

REQUESTS = [request(*row) for row in ROWS]
LITTLE = LoadingOptions(disk_offload=True, offload_memory_bytes=170_000)  # Of 300,000.


@pytest.mark.parametrize(
    "settings", [{}, {"static_shapes": True, "max_num_batched_tokens": 32}, {"engine": "padded"}], ids=str
)
def test_tokens_are_unchanged(model_folder, settings):
    assert tokens(worker_for(model_folder, loading=LITTLE, **settings), REQUESTS) == stock_tokens(tiny_model(), ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["planned", "padded"])
def test_fp8_converts_an_offloaded_model_as_any_other(model_folder, tmp_path, engine):
    settings = {"fp8": Fp8Settings(min_agreement=0.3), "store": tmp_path, "engine": engine}
    offloaded, whole = (worker_for(model_folder, loading=loading, **settings) for loading in (LITTLE, LoadingOptions()))
    assert (tokens(offloaded, REQUESTS), offloaded.profile.variant) == (tokens(whole, REQUESTS), whole.profile.variant)


def test_what_cannot_work_is_refused(run, tmp_path):
    save_adapter(tmp_path / "adapter", "lora")
    for flags, said in [
        (["--offload-memory-bytes", 10**6], "needs --disk-offload"),
        (["--disk-offload", "--offload-memory-bytes", 1000], "raise --offload-memory-bytes"),
        (["--disk-offload", "--adapter", tmp_path / "adapter"], "--disk-offload and an adapter cannot"),
    ]:
        refused = run([chat("Hi")], *flags)
        assert (refused.status, said in refused.err.splitlines()[-1]) == (2, True), refused.err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts all private memory against RLIMIT_DATA")
def test_a_model_runs_under_a_memory_cap_smaller_than_itself(tmp_path, output):
    cap, folder = 1200 * 2**20, tmp_path / "model"
    model = tiny_model(hidden_size=1024, intermediate_size=8192, num_hidden_layers=1, initializer_range=0.05)
    layer = model.model.layers[0]
    model.config.num_hidden_layers, model.model.layers = 14, torch.nn.ModuleList([layer] * 14)
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    assert sum(weight.nbytes for weight in weights.values()) > 1.2 * cap
    model.save_pretrained(folder, state_dict=weights, max_shard_size="40MB")
    byte_level_tokenizer().save_pretrained(folder)
    del weights

    batch = write_batch(tmp_path / "batch.jsonl", [completion(prompt_of(7), max_tokens=3, return_token_ids=True)])
    command = [sys.executable, "-m", "warmbatch", "run", batch, "-o", output, "--model", folder, "--dtype", "float32"]

    def capped(*flags):
        return subprocess.run(
            [*command, "--max-num-seqs", "1", *flags],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )

    assert "memory" in capped().stderr.splitlines()[-1].lower()
    done = capped("--disk-offload", "--offload-memory-bytes", str(250 * 2**20))
    assert done.returncode == 0, done.stderr
    assert [bodies(output)[0]["choices"][0]["token_ids"]] == stock_tokens(model, [(7, 3)], use_cache=False)
