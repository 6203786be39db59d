"""Hides the latency of many small requests."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")


def in_parallel(function: Callable[[Item], Value], items: Iterable[Item], threads: int = 16) -> Iterator[Value]:
    """Do what `map` does, on threads, and stay at most `threads` items ahead of the reader."""
    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[Value]] = deque()
        for item in items:
            ahead.append(pool.submit(copy_context().run, function, item))  # For the spelling of options.
            if len(ahead) >= threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
