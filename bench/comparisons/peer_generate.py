"""Time plain `generate()` on a greedy workload: `peer_generate DTYPE WORKLOAD.jsonl`.

It runs batches of 32 rows in file order, as a simple script would.
"""

import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH_ROWS = 32


def main(dtype: str, workload: Path) -> None:
    bodies = [json.loads(line)["body"] for line in workload.read_text(encoding="utf-8").splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(bodies[0]["model"], padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(bodies[0]["model"], dtype=getattr(torch, dtype))
    model.generate(**tokenizer(["Warm up."], return_tensors="pt"), max_new_tokens=4, do_sample=False)

    start = time.perf_counter()
    for batch in (bodies[at : at + BATCH_ROWS] for at in range(0, len(bodies), BATCH_ROWS)):
        chats = [body["messages"] for body in batch]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        longest = max(body["max_tokens"] for body in batch)
        model.generate(**inputs, min_new_tokens=longest, max_new_tokens=longest, do_sample=False)
    print(json.dumps({"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
