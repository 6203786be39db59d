"""What 100,000 and 1,000,000 rows on 32 workers ask of Redis, S3, `status` and the controller, with the model faked.

The processes outnumber the cores, so times are processor times.
"""

import time
from collections import Counter
from statistics import median

from fleet.rig import count_s3_requests, rig
from jobs.job_layer import write_tickets

WORKERS = 32
STEP_SECONDS = 2.5  # So a worker takes about 10 s for a shard of 1,000 rows.
IDLE_SECONDS = 20

own_requests: list[str] = []


def measure(rows: int) -> dict[str, float]:
    with rig() as stage:
        write_tickets(batch := stage.folder / "batch.jsonl", rows)
        job = stage.client.submit(batch)
        workers = [stage.start("worker", "--model", "fake", FAKE_STEP_SECONDS=STEP_SECONDS) for _ in range(WORKERS)]
        stage.wait_for_workers(WORKERS)

        def commands() -> int:
            return stage.redis.info("stats")["total_commands_processed"]

        before = commands()
        time.sleep(IDLE_SECONDS)
        idle_rate, before, began = (commands() - before) / IDLE_SECONDS, commands(), time.time()
        controller, memory, data, calls = stage.start("controller"), [], [], []
        while True:
            time.sleep(0.5)
            memory.append(stage.redis.info("memory")["used_memory"])
            data.append(sum(stage.redis.memory_usage(key, samples=0) or 0 for key in stage.redis.keys("*")))
            own_requests.clear()
            started, status = time.process_time(), job.status()
            if status.is_final:
                break
            if status.shards.running:
                calls.append((time.process_time() - started, len(own_requests)))
        assert (status.rows.succeeded, status.tokens.completion, len(status.workers)) == (rows, 7 * rows, WORKERS)
        seconds, shards = time.time() - began, status.shards.total
        requests = Counter(
            entry["action"] for worker in workers for entry in worker.readings("s3") if entry["at"] > began
        )
        return {
            "Seconds to run": seconds,
            "Redis: its keys at peak, KiB": max(data) / 1024,
            "Redis: `used_memory` at peak, KiB": max(memory) / 1024,
            "`status`: ms": 1000 * median(cost for cost, _ in calls),
            "`status`: S3 requests": median(count for _, count in calls),
            "A controller pass: ms": 1000 * median(entry["seconds"] for entry in controller.readings("pass")),
            **{f"Workers' S3 {action}s a shard": requests[action] / shards for action in ("write", "read", "list")},
            "The controller's S3 requests a shard": len(controller.readings("s3")) / shards,
            "Redis commands a shard, all included": (commands() - before) / shards,
            "Redis commands a second from an idle worker": idle_rate / WORKERS,
        }


if __name__ == "__main__":
    count_s3_requests(own_requests.append)
    small, large = measure(100_000), measure(1_000_000)
    print("| | 100,000 rows | 1,000,000 rows | Ratio |\n|---|---|---|---|")
    for name in small:
        print(f"| {name} | {small[name]:,.1f} | {large[name]:,.1f} | {large[name] / small[name]:.2f}x |")
