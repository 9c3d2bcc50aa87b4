"""A queue in which owners take turns, so that one with many jobs does not make the others wait for them all."""

import threading
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Turns(Generic[T]):
    """The entries of one owner keep their order. Any thread may use it."""

    def __init__(self) -> None:
        self._waiting: dict[str, deque[T]] = {}
        self._lock = threading.Lock()

    def put(self, owner: str, entry: T) -> None:
        with self._lock:
            self._waiting.setdefault(owner, deque()).append(entry)

    def take(self) -> T:
        """The oldest entry of the first owner in line, who then goes to the back. There has to be one."""
        with self._lock:
            owner = next(iter(self._waiting))
            entries = self._waiting.pop(owner)
            entry = entries.popleft()
            if entries:
                self._waiting[owner] = entries
            return entry
