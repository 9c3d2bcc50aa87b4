"""Keeps what could be made again, the uniform halves of keys and encoded diagonals, for as long as memory allows."""

import os
import resource
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

from ringloom.support import memory
from ringloom.support.arrays import Place, is_cpu, loaded_torch
from ringloom.support.errors import InputError

T = TypeVar("T")

# A server keeps uniform key halves and encoded diagonals only while it is smaller than this.
LARGEST_PROCESS = 11 * 10**9
# The cache may have this share of the limit, however much else the process holds.
_ASSURED_SHARE = 1 / 8
# A model's diagonals are used once a run, and keys many times, so the diagonals leave some of the limit to the keys.
_WEIGHTS_SHARE = 0.7
# An entry gives way to one that is asked for more than this many times as often.
_MORE_OFTEN = 4


@cache
def _host_limit() -> int:
    """Half of the machine's memory, or of the container's, and at most 11 GB."""
    return min(memory.total() // 2, LARGEST_PROCESS)


def _in_use_and_limit(device: Place) -> tuple[int, int]:
    if not is_cpu(device):
        cuda = loaded_torch().cuda
        free, total = cuda.mem_get_info(device)
        idle = cuda.memory_reserved(device) - cuda.memory_allocated(device)
        return total - free - idle, total * 3 // 4
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"), _host_limit()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024), _host_limit()


class Cache:
    """Entries live as long as their owner. In a full cache, one gives way only to what is used far more often, such as
    a bootstrap's keys. Age is no guide: a program goes through its operands in a cycle, so the entry used longest ago
    is the one that is needed next.

    `budget` bounds the entries' bytes, and weights leave `reserved` bytes of it to the rest. Without a budget,
    entries are admitted while the whole process is small enough.
    """

    def __init__(self, budget: int | None = None, reserved: int = 0) -> None:
        if budget is not None and (type(budget) is not int or budget < 0):
            raise InputError(f"cache_bytes must be None or an integer from 0 up, not {budget!r}.")
        self.budget, self._reserved, self._follows_process = budget, reserved, budget is None
        self._entries: weakref.WeakKeyDictionary[Any, dict[Hashable, tuple[Any, int, bool]]] = (
            weakref.WeakKeyDictionary()
        )
        self._uses: weakref.WeakKeyDictionary[Any, Counter[Hashable]] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> str | tuple[type, tuple[int | None, int]]:
        return "shared_cache" if self is shared_cache else (Cache, (self.budget, self._reserved))

    def leaving_room(self, working: int, reused: int) -> "Cache":
        """The same entries, for a program that will need `working` bytes of the host, and reads `reused` ones often."""
        in_use, limit = _in_use_and_limit("cpu")
        view = Cache()
        view.budget = int(max(limit - (in_use - self.nbytes) - working, _ASSURED_SHARE * limit))
        view._entries, view._uses, view._reserved = self._entries, self._uses, min(reused, view.budget)
        return view

    @property
    def nbytes(self) -> int:
        return sum(size for _, _, size, _ in self._all())

    def _all(self) -> list[tuple[object, Hashable, int, bool]]:
        """Each entry's owner, key and size, and whether it is a weight."""
        owners = [reference() for reference in self._entries.keyrefs()]
        tables = [(owner, self._entries.get(owner, {})) for owner in owners if owner is not None]
        return [(owner, key, *entry[1:]) for owner, table in tables for key, entry in table.copy().items()]

    def find(self, owner: object, key: Hashable) -> Any:
        """The entry, or None."""
        (self._uses.get(owner) or self._uses.setdefault(owner, Counter()))[key] += 1
        return self._entries.get(owner, {}).get(key, (None,))[0]

    def forget(self, owner: object, key: Hashable) -> None:
        self._entries.get(owner, {}).pop(key, None)

    def get(
        self,
        owner: object,
        key: Hashable,
        nbytes: int,
        make: Callable[[], T],
        device: Place,
        is_weight: bool = False,
    ) -> T | None:
        """The entry, made now if it fits; None if it does not.

        Two threads may both make it. They make the same, and one of the two stays.
        """
        entry: T | None = self.find(owner, key)
        if entry is None and (
            self._admits(nbytes, device, is_weight)
            # On a GPU, another stream may still be reading what would give way.
            or (is_cpu(device) and not is_weight and self._displace(nbytes, self._uses[owner][key]))
        ):
            entry = make()
            if not is_cpu(device):
                # Its readers may be on other streams, which nothing else orders after this one.
                loaded_torch().cuda.current_stream(device).synchronize()
            self._entries.setdefault(owner, {})[key] = entry, nbytes, is_weight
        return entry

    def _displace(self, nbytes: int, uses: int) -> bool:
        """Forgets the least used entries, if those with far fewer `uses` have so many bytes between them."""
        ranked = sorted(self._all(), key=lambda entry: self._uses[entry[0]][entry[1]])
        rare = [entry for entry in ranked if _MORE_OFTEN * self._uses[entry[0]][entry[1]] < uses]
        for count, freed in enumerate(accumulate(size for _, _, size, _ in rare), 1):
            if freed >= nbytes:
                for owner, key, _, _ in rare[:count]:
                    self.forget(owner, key)
                return True
        return False

    def _admits(self, nbytes: int, device: Place, is_weight: bool) -> bool:
        if self.budget is not None:
            weights = (
                nbytes + sum(size for _, _, size, weight in self._all() if weight) if is_weight else -self._reserved
            )
            fits = max(self.nbytes + nbytes, weights + self._reserved) <= self.budget
            if not (fits and self._follows_process):
                return fits
        (in_use, limit), share = _in_use_and_limit(device), _WEIGHTS_SHARE if is_weight else 1
        return in_use + nbytes <= share * limit or self.nbytes + nbytes <= _ASSURED_SHARE * limit


shared_cache = Cache()
