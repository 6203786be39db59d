"""Estimate how long plain `generate()` takes on a workload: `peer_generate.py DTYPE WORKLOAD.jsonl [all]`.

It runs batches of 32 sequences in file order, as a simple script would. Without `all` it runs only the first, and
scales up by the number of rows.
"""

import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SEQUENCES = 32


def main(dtype: str, workload: Path, is_whole: bool) -> None:
    bodies = [json.loads(line)["body"] for line in workload.read_text(encoding="utf-8").splitlines()]
    first = bodies[0]
    size = SEQUENCES // first.get("n", 1)
    timed = bodies if is_whole else bodies[:size]
    tokenizer = AutoTokenizer.from_pretrained(first["model"], padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(first["model"], dtype=getattr(torch, dtype))
    options = {"do_sample": False}
    if first["temperature"]:
        options = {"do_sample": True, "temperature": first["temperature"], "top_p": first["top_p"], "top_k": 0}
    model.generate(**tokenizer(["Warm up."], return_tensors="pt"), max_new_tokens=4, **options)

    start = time.perf_counter()
    for batch in (timed[at : at + size] for at in range(0, len(timed), size)):
        chats = [body["messages"] for body in batch]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        longest = max(body["max_tokens"] for body in batch)
        model.generate(
            **inputs, min_new_tokens=longest, max_new_tokens=longest, num_return_sequences=first.get("n", 1), **options
        )
    print(json.dumps({"seconds": (time.perf_counter() - start) * len(bodies) / len(timed)}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:] == ["all"])
