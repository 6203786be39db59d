"""`run --data-parallel` for a model that generates, on the stand-in's cards."""

import subprocess
import sys

from support.batches import answers, completion, read_lines, write_batch

ROWS = [completion(f"Row {at}", max_tokens=3) for at in range(6)]
SMALL = "--engine", "planned", "--max-model-len", "32", "--max-num-seqs", "4", "--max-num-batched-tokens", "32"


def test_each_copy_takes_one_of_the_visible_modules(stock, tmp_path, clean_environment, run, output):
    folder, _ = stock["llama"]
    batch = write_batch(tmp_path / "rows.jsonl", ROWS)
    command = [sys.executable, "-m", "warmbatch", "run", batch, "-o", spread := tmp_path / "spread.jsonl"]
    flags = "--model", folder, "--dtype", "float32", "--hpu-mode", "eager", *SMALL, "--data-parallel", "2"
    variables = {"STANDIN_LOG": str(log := tmp_path / "calls"), "STANDIN_CARDS": "8", "HABANA_VISIBLE_MODULES": "6,3"}
    done = subprocess.run([*command, *flags], env=clean_environment | variables, capture_output=True, text=True)
    assert (done.returncode, "eager mode, 2 copies" in done.stderr, "Self-check" in done.stderr) == (0, True, True), (
        done.stderr
    )
    # The first process only counts the cards, and the command's own never loads torch.
    counter, *copies = (call["module"] for call in read_lines(log) if call["call"] == "import torch")
    assert (counter, sorted(copies)) == (None, ["3", "6"])

    assert run(ROWS, "--device", "cpu", "--store", tmp_path / "other", model=folder).status == 0
    assert [each[1] for each in answers(spread)] == [each[1] for each in answers(output)]
