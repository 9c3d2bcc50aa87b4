"""Progress bars for long work: on standard error, on a terminal only, and only once the work has proved slow."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

_DELAY_SECONDS = 0.5
_REDRAW_SECONDS = 0.1
_terminal = threading.Lock()
_open_bar: ContextVar["_Bar | None"] = ContextVar("open_bar", default=None)
_listener: ContextVar["_Listener | None"] = ContextVar("listener", default=None)


@dataclass(eq=False)
class _Count:
    description: str
    total: float
    done: float = 0.0


class _Listener:
    """Joins nested work into one share: inner work of the same description is part of one step of the outer."""

    def __init__(self, hear: Callable[[str, float], None]) -> None:
        self._hear, self._open = hear, list[_Count]()

    @contextmanager
    def counting(self, count: _Count) -> Iterator[Callable[..., None]]:
        def advance(steps: float = 1) -> None:
            count.done += steps
            share = 0.0
            description = self._open[0].description
            for each in reversed(self._open):
                if each.description == description:
                    share = min((each.done + share) / each.total, 1.0)
            self._hear(description, share)

        self._open.append(count)
        try:
            advance(0)
            yield advance
        finally:
            self._open.remove(count)


class _Bar:
    """Counts steps, and draws from the counting thread: a thread of its own would not survive a fork."""

    def __init__(self, description: str, total: float | None, stack: ExitStack) -> None:
        self.description, self._total, self._stack = description, total, stack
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
        from rich.markup import escape
        from rich.progress import Progress

        console = Console(stderr=True)
        display = Progress(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
        task = self._stack.enter_context(display).add_task("", total=self._total)
        return lambda: display.update(task, description=escape(self.description), completed=self._done, refresh=True)


@contextmanager
def listening(hear: Callable[[str, float], None]) -> Iterator[None]:
    """In place of bars, this thread calls `hear(description, share done)` at each step. Raising ends the work."""
    token = _listener.set(_Listener(hear))
    try:
        yield
    finally:
        _listener.reset(token)


def is_watched() -> bool:
    """Whether steps are worth counting: there is a listener or a terminal."""
    return _listener.get() is not None or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Yields `advance(steps=1)`. While one bar is open, nested and concurrent ones stay silent."""
    if (listener := _listener.get()) is not None:
        with listener.counting(_Count(description, total or math.inf)) as advance:
            yield advance
        return
    if not (is_watched() and _terminal.acquire(blocking=False)):
        yield lambda steps=1: None
        return
    with ExitStack() as stack:
        stack.callback(_terminal.release)
        bar = _Bar(description, total, stack)
        _open_bar.set(bar)
        stack.callback(_open_bar.set, None)
        yield bar.advance


def announce(description: str | None = None) -> None:
    """Says what the work under this thread's open bar has come to, or without arguments just that it goes on."""
    if (bar := _open_bar.get()) is not None:
        bar.description = description or bar.description
        bar.advance(0)


def track(items: Iterable[T], description: str) -> Iterator[T]:
    """Iterates over `items` under a progress bar."""
    with progress(description, len(items) if isinstance(items, Sized) else None) as advance:
        for item in items:
            yield item
            advance()
