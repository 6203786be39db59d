"""What a quantized checkpoint costs on a CPU, and whether it gives transformers' tokens.

    python bench quantized [MODEL]

compressed-tensors quantizes the model in each scheme. The job is 32 rows of 128 tokens with answers of 32, on one
thread, and its time is the process's own.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from warmbatch_worker.config.settings import LoadingOptions
from warmbatch_worker.loading.quantization.calibration_prompts import PROMPTS

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.models.quantized import library_model, save_compressed
from support.workers import request, tokens, worker_for

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = [("w4a16", "auto"), ("w8a8", "auto"), ("w8a8", "expanded"), ("fp8-channel", "auto")]
ROWS, PROMPT, ANSWER = 32, 128, 32
COMPARED_ROWS = 4


def measure(name: str, folder: Path, load_format: str, prompts: list[list[int]]) -> None:
    started = time.process_time()
    worker = worker_for(folder, loading=LoadingOptions(load_format=load_format), max_num_seqs=ROWS, threads=1)
    warm = time.process_time()
    answers = tokens(worker, [request(prompt, ANSWER, stopping={"ignore_eos": True}) for prompt in prompts])
    speed = ROWS * (PROMPT + ANSWER) / (time.process_time() - warm)
    rows = torch.tensor([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)][:COMPARED_ROWS])
    library = library_model(folder)
    theirs = picks(library, rows)
    library.set_attn_implementation("sdpa")  # It differs from the other attention only in its last bits.
    same = [(theirs == other).sum().item() for other in (rows[:, PROMPT:], picks(library, rows))]
    print(f"| {name} | {load_format} | {warm - started:.1f} | {speed:,.0f} | {same[0]} | {same[1]} |", flush=True)


@torch.no_grad()
def picks(model: torch.nn.Module, rows: torch.Tensor) -> torch.Tensor:
    """Return the model's choice for each token of the answers, given our tokens before it."""
    return model(rows).logits[:, PROMPT - 1 : -1].argmax(-1)


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    # Each row begins with another of the texts, so that none shares a prefix.
    texts = ("\n".join([*PROMPTS[row:], *PROMPTS[:row]]) for row in range(ROWS))
    prompts = [tokenizer.encode(text)[:PROMPT] for text in texts]
    print(
        "| Checkpoint | `--load-format` | Start, s | Tokens/s | Same picks as transformers | Transformers with itself |"
    )
    for scheme, load_format in [(None, "auto"), *CASES]:
        with tempfile.TemporaryDirectory() as folder:
            model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
            if scheme:
                save_compressed(Path(folder), scheme, model=model)
            else:
                model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            measure(scheme or "original", Path(folder), load_format, prompts)


if __name__ == "__main__":
    main()
