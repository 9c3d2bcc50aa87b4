"""Keeps what could be made again, the uniform halves of keys and encoded diagonals, for as long as memory allows."""

import os
import resource
import sys
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch

from ringloom import memory
from ringloom.errors import InputError

T = TypeVar("T")

# A server keeps uniform key halves and encoded diagonals only while it is smaller than this.
LARGEST_PROCESS = 12 << 30
# The cache may have this share of the limit, however much else the process holds.
_ASSURED_SHARE = 1 / 8


@cache
def _host_limit() -> int:
    """Half of the machine's memory, or of the container's, and at most 12 GiB."""
    return min(memory.total() // 2, LARGEST_PROCESS)


def _in_use_and_limit(device: torch.device) -> tuple[int, int]:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free, total * 3 // 4
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"), _host_limit()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024), _host_limit()


class Cache:
    """Entries live as long as their owner. A full cache admits nothing more and evicts nothing: a program goes through
    its operands in a cycle, so the entry used longest ago is the one that is needed next.

    `budget` bounds the entries' bytes. Without one, they are admitted while the whole process is small enough.
    """

    def __init__(self, budget: int | None = None) -> None:
        if budget is not None and (type(budget) is not int or budget < 0):
            raise InputError(f"cache_bytes must be None or an integer from 0 up, not {budget!r}.")
        self.budget = budget
        self._entries: weakref.WeakKeyDictionary[Any, dict[Hashable, tuple[Any, int]]] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> str | tuple[type, tuple[int | None]]:
        return "shared_cache" if self is shared_cache else (Cache, (self.budget,))

    @property
    def nbytes(self) -> int:
        owners = [reference() for reference in self._entries.keyrefs()]
        tables = [self._entries.get(owner, {}) for owner in owners if owner is not None]
        return sum(size for table in tables for _, size in list(table.values()))

    def find(self, owner: object, key: Hashable) -> Any:
        """The entry, or None."""
        return self._entries.get(owner, {}).get(key, (None,))[0]

    def forget(self, owner: object, key: Hashable) -> None:
        self._entries.get(owner, {}).pop(key, None)

    def get(
        self, owner: object, key: Hashable, nbytes: int, make: Callable[[], T], device: torch.device, share: float = 1.0
    ) -> T | None:
        """The entry, made now if it fits within `share` of the room; None if it does not.

        Two threads may both make it. They make the same, and one of the two stays.
        """
        entry: T | None = self.find(owner, key)
        if entry is None and self._admits(nbytes, device, share):
            entry = make()
            self._entries.setdefault(owner, {})[key] = entry, nbytes
        return entry

    def _admits(self, nbytes: int, device: torch.device, share: float) -> bool:
        if self.budget is not None:
            return self.nbytes + nbytes <= self.budget
        in_use, limit = _in_use_and_limit(device)
        return in_use + nbytes <= share * limit or self.nbytes + nbytes <= _ASSURED_SHARE * limit


shared_cache = Cache()
