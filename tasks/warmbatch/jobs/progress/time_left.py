"""Estimates a running job's time left from its tokens. Finished rows alone mislead, since the short ones end first."""

import math

from warmbatch.jobs.counters import Counters
from warmbatch_worker.result import RunningRows


def seconds_left(done: Counters, running: RunningRows, rows_left: int, seconds: float) -> float | None:
    """`done` and `running` are the work of those seconds. `rows_left` includes the running rows."""
    begun = done.succeeded + running.rows
    if not begun:
        return None
    prompt_tokens = done.prompt_computed + running.prompt_computed
    completion_tokens = done.completion_tokens + running.completion_tokens
    waiting = max(0, rows_left - running.rows)
    if not prompt_tokens + completion_tokens:
        return seconds * rows_left / begun

    # An answer ends by itself once in so many tokens. Until one has, each is taken to reach its limit.
    ended = done.succeeded - done.cut_off
    until_end = completion_tokens / ended if ended else math.inf
    if running.rows:
        rest_of_running = min(running.tokens_to_limit, until_end * running.rows)
        answer_tokens = min(until_end, (running.completion_tokens + running.tokens_to_limit) / running.rows)
    else:
        rest_of_running = 0
        answer_tokens = completion_tokens / begun
    tokens_left = rest_of_running + waiting * (prompt_tokens / begun + answer_tokens)
    return seconds * tokens_left / (prompt_tokens + completion_tokens)
