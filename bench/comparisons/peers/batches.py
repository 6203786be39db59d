"""What the peers' scripts share. Each stays warm, and answers a path on standard input with a line of JSON."""

import json
import sys
import time
from collections.abc import Callable
from itertools import pairwise, takewhile
from operator import eq
from pathlib import Path
from typing import Any

_LEAST_PREFIX = 128


def serve(version: str, reset: Callable[[], object], run: Callable[[list[dict]], int]) -> None:
    """`reset` empties the prefix cache. `run` answers the requests, and returns how many tokens it generated."""
    print(json.dumps({"ready": version}), flush=True)
    for line in sys.stdin:
        bodies = [json.loads(row)["body"] for row in Path(line.strip()).read_text(encoding="utf-8").splitlines()]
        reset()
        start = time.perf_counter()
        tokens = run(bodies)
        print(json.dumps({"seconds": time.perf_counter() - start, "completion_tokens": tokens}), flush=True)


def sorted_prompts(tokenizer: Any, bodies: list[dict]) -> list[tuple[list[int], dict]]:
    options = {"add_generation_prompt": True, "return_dict": False}
    prompts = [(tokenizer.apply_chat_template(body["messages"], **options), body) for body in bodies]
    return sorted(prompts, key=lambda pair: pair[0])


def long_prefixes(prompts: list[list[int]]) -> list[list[int]]:
    """Return the long prefixes of sorted prompts, for an engine that shares only what it has computed earlier."""
    prefixes: list[list[int]] = []
    for pair in pairwise(prompts):
        shared = _common(*pair)
        known = len(_common(shared, prefixes[-1])) if prefixes else 0
        if len(shared) - known >= _LEAST_PREFIX:
            prefixes.append(shared)
    return prefixes


def _common(one: list[int], other: list[int]) -> list[int]:
    return one[: len(list(takewhile(bool, map(eq, one, other))))]
