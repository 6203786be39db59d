"""Print the least time this CPU needs for each workload: `limit DTYPE WORKLOAD.jsonl...`.

The limit is the job's necessary arithmetic, with every shared prefix computed once, divided by the best
matrix-multiply rate measured now in that dtype. It charges nothing for memory traffic or sampling.
Needs torch and transformers. Prints one JSON object per workload.
"""

import json
import sys
import time
from functools import partial
from itertools import takewhile
from operator import eq
from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer


def peak_flops(dtype: torch.dtype) -> float:
    """The best rate of torch's plain and oneDNN's prepacked linear layer over a few shapes."""
    best = 0.0
    for rows, inputs, outputs in ((256, 576, 3072), (1024, 576, 3072), (1024, 2048, 2048)):
        x, weight = torch.randn(rows, inputs).to(dtype), torch.randn(outputs, inputs).to(dtype)
        kernels = [partial(torch.nn.functional.linear, x, weight)]
        if dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported():
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
            kernels.append(partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""))
        for kernel in kernels:
            rates = []
            for _ in range(15):
                start = time.perf_counter()
                kernel()
                rates.append(2 * rows * inputs * outputs / (time.perf_counter() - start))
            best = max(best, sorted(rates)[-3])
    return best


def necessary_work(bodies: list[dict]) -> dict[str, int]:
    """Count the tokens and floating-point operations of a chat workload on a Llama-like model."""
    config = AutoConfig.from_pretrained(bodies[0]["model"])
    tokenizer = AutoTokenizer.from_pretrained(bodies[0]["model"])
    width, layers = config.hidden_size, config.num_hidden_layers
    kv_width = width * config.num_key_value_heads // config.num_attention_heads
    per_token = 2 * layers * width * (2 * width + 2 * kv_width + 3 * config.intermediate_size)
    per_logits = 2 * width * config.vocab_size
    per_attended_position = 4 * layers * width

    def forward(start: int, end: int) -> int:
        return (end - start) * per_token + sum(range(start + 1, end + 1)) * per_attended_position

    def prompt(body: dict) -> list[int]:
        return tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, return_dict=False)

    flops = distinct = completion = 0
    previous: list[int] = []
    for ids, samples, length in sorted((prompt(b), b.get("n", 1), b["max_tokens"]) for b in bodies):
        shared = sum(1 for _ in takewhile(bool, map(eq, previous, ids)))
        flops += forward(shared, len(ids)) + per_logits
        flops += samples * (forward(len(ids), len(ids) + length - 1) + (length - 1) * per_logits)
        distinct += len(ids) - shared
        completion += samples * length
        previous = ids
    return {"distinct_prompt_tokens": distinct, "completion_tokens": completion, "flops": flops}


def main(dtype: str, workloads: list[Path]) -> None:
    peak = peak_flops(getattr(torch, dtype))
    for workload in workloads:
        with workload.open(encoding="utf-8") as lines:
            work = necessary_work([json.loads(line)["body"] for line in lines])
        limit = {"peak_gflops": round(peak / 1e9), "limit_seconds": round(work["flops"] / peak, 2)}
        print(json.dumps({"workload": workload.stem, **work, **limit}))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(sys.argv[1], [Path(name) for name in sys.argv[2:]])
