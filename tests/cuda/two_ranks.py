"""Prints a worker's tokens on two ranks, before and after it falls back. A process can join only one group of ranks."""

import json
import sys
from unittest import mock

from support.workers import request, tokens, worker_for
from warmbatch_worker.startup.self_check import SelfChecker

with mock.patch.object(SelfChecker, "run", return_value=None):  # It would take the interpreter minutes.
    worker = worker_for(
        sys.argv[1], device="cuda", tensor_parallel=2, parallel_strategy="native", kv_cache_memory_bytes=2**20
    )
found = {}
for _ in range(2):
    found[type(worker.engine.backend.sampler).__name__] = tokens(worker, [request(7, 4)])
    worker.engine.reset()
    worker.engine.backend.fall_back()
json.dump(found, sys.stdout)
