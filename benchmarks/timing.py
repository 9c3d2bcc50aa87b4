"""How benchmarks take a time. It also runs in the peers' environment, on Python 3.10."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise


def best_seconds(action: Callable[[], object], seconds: float = 1.0, runs: int = 3) -> float:
    """The shortest of at least `runs` calls, repeated until they have taken `seconds` together."""
    best, spent, count = float("inf"), 0.0, 0
    while count < runs or spent < seconds:
        started = time.perf_counter()
        action()
        elapsed = time.perf_counter() - started
        best, spent, count = min(best, elapsed), spent + elapsed, count + 1
    return best


@contextmanager
def interrupt_delay() -> Iterator[None]:
    """Prints the longest that Ctrl-C would have waited: the widest gap between the turns of a signal handler."""
    turns = [time.perf_counter()]
    previous = signal.signal(signal.SIGALRM, lambda *_: turns.append(time.perf_counter()))
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    delay = max(end - start for start, end in pairwise([*turns, time.perf_counter()]))
    print(f"Ctrl-C would have waited at most {delay:.2f} s")
