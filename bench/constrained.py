"""A classification job under a JSON schema, against the same prompts and answer lengths without one, taking turns."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

import workloads
from speed import spread, time_warmbatch

TOPICS = ["writing", "mathematics", "advice", "facts", "programming", "other"]
SCHEMA = {
    "type": "object",
    "properties": {"topic": {"enum": TOPICS}, "needs_input": {"type": "boolean"}, "difficulty": {"enum": [1, 2, 3]}},
    "required": ["topic", "needs_input", "difficulty"],
}


def write(path: Path, bodies: list[dict]) -> Path:
    lines = ({"custom_id": str(at), "url": "/v1/chat/completions", "body": body} for at, body in enumerate(bodies))
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    texts = [task["instruction"] for task in workloads.rows(options.data / "self_instruct_seed_tasks.jsonl")]
    texts += [problem["question"] for problem in workloads.rows(options.data / "gsm8k_test_300.jsonl")[:125]]
    prompts = [f"Classify this request as JSON, with a topic among {', '.join(TOPICS)}.\n\n{text}" for text in texts]
    rates: dict[str, list[float]] = {"constrained": [], "free": []}
    with tempfile.TemporaryDirectory() as folder:
        held = [workloads.chat(prompt, 64, ignore_eos=False, structured_outputs={"json": SCHEMA}) for prompt in prompts]
        for _ in range(options.rounds):
            stats = time_warmbatch(write(Path(folder, "held.jsonl"), held), options.dtype)
            assert not stats["rows"]["cut_off"]
            rates["constrained"].append(stats["per_second"]["completion_tokens"])
            free = [workloads.chat(prompt, round(stats["tokens"]["completion"] / len(prompts))) for prompt in prompts]
            stats = time_warmbatch(write(Path(folder, "free.jsonl"), free), options.dtype)
            rates["free"].append(stats["per_second"]["completion_tokens"])
    print(*(f"{name}: {spread(own)} generated tokens/s" for name, own in rates.items()), sep="\n")
    print(f"Constrained against free: {median(rates['constrained']) / median(rates['free']):.0%}")


if __name__ == "__main__":
    main()
