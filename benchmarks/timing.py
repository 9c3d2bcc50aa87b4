"""The one way in which benchmarks take a time. It also runs in the peers' environment, on Python 3.10."""

import time
from collections.abc import Callable


def best_seconds(action: Callable[[], object], seconds: float = 1.0, runs: int = 3) -> float:
    """The shortest of at least `runs` calls, repeated until they have taken `seconds` together."""
    best, spent, count = float("inf"), 0.0, 0
    while count < runs or spent < seconds:
        started = time.perf_counter()
        action()
        elapsed = time.perf_counter() - started
        best, spent, count = min(best, elapsed), spent + elapsed, count + 1
    return best
