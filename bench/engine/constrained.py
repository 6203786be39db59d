"""A classification job under a JSON schema, against the same prompts and answer lengths without one, taking turns."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from common import workloads
from comparisons.speed import spread, time_warmbatch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    held = list(workloads.classify(options.data))
    prompts = [body["messages"][0]["content"] for body in held]
    rates: dict[str, list[float]] = {"constrained": [], "free": []}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(options.rounds):
            stats = time_warmbatch(workloads.write(Path(folder, "held.jsonl"), held), options.dtype)
            assert not stats["rows"]["cut_off"]
            rates["constrained"].append(stats["per_second"]["completion_tokens"])
            free = [workloads.chat(prompt, round(stats["tokens"]["completion"] / len(prompts))) for prompt in prompts]
            stats = time_warmbatch(workloads.write(Path(folder, "free.jsonl"), free), options.dtype)
            rates["free"].append(stats["per_second"]["completion_tokens"])
    print(*(f"{name}: {spread(own)} generated tokens/s" for name, own in rates.items()), sep="\n")
    print(f"Constrained against free: {median(rates['constrained']) / median(rates['free']):.0%}")


if __name__ == "__main__":
    main()
