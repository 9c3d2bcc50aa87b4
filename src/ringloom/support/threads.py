"""How many threads work may take, and the pool that they come from."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class Team:
    """So many `helpers` are at work for one thread."""

    helpers: int = 0


_local, _ALONE = threading.local(), Team()


@cache
def workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="ringloom")


# Threads do not survive a fork.
os.register_at_fork(after_in_child=workers.cache_clear)


def in_all() -> int:
    """As `torch.set_num_threads` says where PyTorch is loaded, and else one for each core."""
    if (count := getattr(_local, "count", None)) is not None:
        return int(count)
    torch = sys.modules.get("torch")
    return int(torch.get_num_threads()) if torch else cores()


def allowed() -> int:
    """Those of `in_all` that are not helping the calling thread already. Inside `share`, it is 1."""
    return 1 if getattr(_local, "is_sharing", False) else max(in_all() - getattr(_local, "team", _ALONE).helpers, 1)


@contextmanager
def leading(team: Team) -> Iterator[None]:
    """Meanwhile the team's helpers count against what the calling thread is `allowed`."""
    before, _local.team = getattr(_local, "team", _ALONE), team
    try:
        yield
    finally:
        _local.team = before


def cores() -> int:
    """The number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def allow(count: int) -> None:
    """Sets `in_all` for the calling thread alone."""
    _local.count = count


def share(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """The function of each item, on up to so many threads, of which the caller's is one."""
    if min(threads, len(items)) < 2:
        return list(map(function, items))
    numbers, results = iter(range(len(items))), {}

    def work() -> None:
        _local.is_sharing = True
        try:
            for number in numbers:
                results[number] = function(items[number])
        finally:
            _local.is_sharing = False
            deque(numbers, maxlen=0)  # after an error or an interrupt, the others stop too

    futures = [workers().submit(work) for _ in range(min(threads, len(items)) - 1)]
    try:
        work()
    finally:
        for future in futures:
            if not future.cancel():
                future.result()
    return [results[number] for number in range(len(items))]
