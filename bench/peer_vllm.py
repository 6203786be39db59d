"""Time vLLM's CPU back end on Batch files: `peer_vllm.py DTYPE BLOCK_SIZE WORKLOAD.jsonl...`.

Runs in vLLM's own environment (see docs/benchmarks.md), started by `speed.py`. Prints one JSON object per workload.
"""

import json
import sys
import time
from pathlib import Path

from vllm import LLM, SamplingParams

# Seeds are left out: they crash vLLM's CPU sampler.
SAMPLING_FIELDS = ("n", "temperature", "top_p", "max_tokens", "ignore_eos")


def read_bodies(workload: Path) -> list[dict]:
    return [json.loads(line)["body"] for line in workload.read_text(encoding="utf-8").splitlines()]


def main(dtype: str, block_size: int, workloads: list[Path]) -> None:
    llm = LLM(read_bodies(workloads[0])[0]["model"], dtype=dtype, block_size=block_size, max_num_seqs=256)
    warm_up = [[{"role": "user", "content": f"Count to {number}."}] for number in range(32)]
    llm.chat(warm_up, SamplingParams(max_tokens=8, temperature=0.8, top_p=0.9), use_tqdm=False)
    for workload in workloads:
        bodies = read_bodies(workload)
        sampling = [SamplingParams(**{key: body[key] for key in SAMPLING_FIELDS if key in body}) for body in bodies]
        llm.reset_prefix_cache()
        start = time.perf_counter()
        results = llm.chat([body["messages"] for body in bodies], sampling, use_tqdm=False)
        seconds = time.perf_counter() - start
        tokens = sum(len(output.token_ids) for result in results for output in result.outputs)
        print(json.dumps({"workload": workload.stem, "seconds": seconds, "completion_tokens": tokens}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), [Path(name) for name in sys.argv[3:]])
