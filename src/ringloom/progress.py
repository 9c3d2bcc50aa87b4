"""Progress bars for long work: on standard error, on a terminal only, and only once the work has proved slow."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from typing import TypeVar

T = TypeVar("T")

_DELAY_SECONDS = 0.5
_REDRAW_SECONDS = 0.1
_terminal = threading.Lock()


class _Bar:
    """Counts steps, and draws from the counting thread: a thread of its own would not survive a fork."""

    def __init__(self, description: str, total: float | None, stack: ExitStack) -> None:
        self._description, self._total, self._stack = description, total, stack
        self._done = 0.0
        self._next_draw = time.monotonic() + _DELAY_SECONDS
        self._draw: Callable[[], None] | None = None

    def advance(self, steps: float = 1) -> None:
        self._done += steps
        if (now := time.monotonic()) >= self._next_draw:
            self._next_draw = now + _REDRAW_SECONDS
            self._draw = self._draw or self._open()
            self._draw()

    def _open(self) -> Callable[[], None]:
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True)
        display = Progress(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
        task = self._stack.enter_context(display).add_task(self._description, total=self._total)
        return lambda: display.update(task, completed=self._done, refresh=True)


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Yields `advance(steps=1)`. While one bar is open, nested and concurrent ones stay silent."""
    if not (sys.stderr is not None and sys.stderr.isatty() and _terminal.acquire(blocking=False)):
        yield lambda steps=1: None
        return
    with ExitStack() as stack:
        stack.callback(_terminal.release)
        yield _Bar(description, total, stack).advance


def track(items: Iterable[T], description: str, total: float | None = None) -> Iterator[T]:
    """Iterates over `items` under a progress bar."""
    with progress(description, len(items) if total is None and isinstance(items, Sized) else total) as advance:
        for item in items:
            yield item
            advance()
