"""Keeps what could be made again, the uniform halves of keys and encoded diagonals, for as long as memory allows."""

import os
import resource
import sys
import time
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

from ringloom.support import memory
from ringloom.support.arrays import Place, is_cpu, loaded_torch
from ringloom.support.errors import InputError

T = TypeVar("T")

# The process may grow to this share of what it holds and could still get.
_PROCESS_SHARE = 3 / 4
# The cache may have this share of the limit, however much else the process holds.
_ASSURED_SHARE = 1 / 8
# A model's diagonals are used once a run, and keys many times, so the diagonals leave some of the limit to the keys.
_WEIGHTS_SHARE = 0.7
# An entry gives way to one that has earned more than this many times as much.
_MORE_OFTEN = 4
# Up to so many bytes are kept at their first use. Fresh pages are dear, so further entries have to earn theirs.
EAGER_BYTES = 1 << 29
# Looking for room reads every entry, so one that was refused asks again when it has earned this many times as much.
_RETRY = 1.25


def _resident() -> int:
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@lru_cache(maxsize=1)
def _host_limit(second: int) -> int:
    """It follows the machine, the container, the process's limits and other processes, and is read once a second."""
    return int(_PROCESS_SHARE * min(memory.total(), _resident() + memory.available()))


def _in_use_and_limit(device: Place) -> tuple[int, int]:
    if is_cpu(device):
        return _resident(), _host_limit(int(time.monotonic()))
    cuda = loaded_torch().cuda
    free, total = cuda.mem_get_info(device)
    idle = cuda.memory_reserved(device) - cuda.memory_allocated(device)
    return total - free - idle, int(_PROCESS_SHARE * total)


@dataclass
class _Entry:
    """`earned` adds up the worth of its uses, also of those that found no `value`."""

    value: Any = None
    nbytes: int = 0
    is_weight: bool = False
    earned: float = 0
    retry: float = 0


class Cache:
    """Entries live as long as their owner. In a full cache, one gives way only to what is used far more often, such as
    a bootstrap's matrices. Age is no guide: a program goes through its operands in a cycle, so the entry used longest
    ago is the one that is needed next.

    `budget` bounds the entries' bytes, and weights leave `reserved` bytes of it to the rest. Without a budget,
    entries are admitted while the whole process is small enough.
    """

    def __init__(self, budget: int | None = None, reserved: int = 0) -> None:
        if budget is not None and (type(budget) is not int or budget < 0):
            raise InputError(f"cache_bytes must be None or an integer from 0 up, not {budget!r}.")
        self.budget, self._reserved, self._follows_process = budget, reserved, budget is None
        self._entries: weakref.WeakKeyDictionary[Any, dict[Hashable, _Entry]] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> str | tuple[type, tuple[int | None, int]]:
        return "shared_cache" if self is shared_cache else (Cache, (self.budget, self._reserved))

    def leaving_room(self, working: int, reused: int) -> "Cache":
        """The same entries, for a program that will need `working` bytes of the host, and reads `reused` ones often."""
        in_use, limit = _in_use_and_limit("cpu")
        view = Cache()
        view.budget = int(max(limit - (in_use - self.nbytes) - working, _ASSURED_SHARE * limit))
        view._entries, view._reserved = self._entries, min(reused, view.budget)
        return view

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._kept())

    def _kept(self) -> list[_Entry]:
        owners = [reference() for reference in self._entries.keyrefs()]
        tables = [self._entries.get(owner, {}).copy() for owner in owners if owner is not None]
        return [entry for table in tables for entry in table.values() if entry.value is not None]

    def _entry(self, owner: object, key: Hashable) -> _Entry:
        table = self._entries.get(owner) or self._entries.setdefault(owner, {})
        return table.get(key) or table.setdefault(key, _Entry())

    def find(self, owner: object, key: Hashable) -> Any:
        """The entry, or None. Only the first counts as a use, since `get` follows the second."""
        entry = self._entry(owner, key)
        entry.earned += entry.value is not None
        return entry.value

    def forget(self, owner: object, key: Hashable) -> None:
        self._entry(owner, key).value = None

    def get(
        self,
        owner: object,
        key: Hashable,
        nbytes: int,
        make: Callable[[], T],
        device: Place,
        is_weight: bool = False,
        worth: float = 1,
    ) -> T | None:
        """The entry, made now if it is to be kept; None if it is not.

        `worth` is the share of the cost of keeping it that one use repays, and that of a weight counts half. So one
        call of a large model keeps few weights. Two threads may both make an entry, and one of the two stays.
        """
        entry = self._entry(owner, key)
        entry.earned += worth / (1 + is_weight)
        value: T | None = entry.value
        if value is not None or entry.earned < entry.retry:
            return value
        if not self._makes_room(nbytes, device, is_weight, entry.earned):
            entry.retry = _RETRY * entry.earned
            return None
        value = make()
        if not is_cpu(device):
            # Its readers may be on other streams, which nothing else orders after this one.
            loaded_torch().cuda.current_stream(device).synchronize()
        entry.nbytes, entry.is_weight, entry.value = nbytes, is_weight, value
        return value

    def _makes_room(self, nbytes: int, device: Place, is_weight: bool, earned: float) -> bool:
        kept = self._kept()
        total = nbytes + sum(entry.nbytes for entry in kept)
        if not is_cpu(device):
            # Its pages cost nothing, and another stream may still be reading what would give way.
            return self._admits(kept, total, nbytes, device, is_weight)
        if earned < 1 and total > EAGER_BYTES:
            return False
        return self._admits(kept, total, nbytes, device, is_weight) or (
            not is_weight and _displace(kept, nbytes, earned)
        )

    def _admits(self, kept: list[_Entry], total: int, nbytes: int, device: Place, is_weight: bool) -> bool:
        if self.budget is not None:
            claimed = nbytes + self._reserved + sum(entry.nbytes for entry in kept if entry.is_weight)
            fits = max(total, claimed if is_weight else 0) <= self.budget
            if not (fits and self._follows_process):
                return fits
        (in_use, limit), share = _in_use_and_limit(device), _WEIGHTS_SHARE if is_weight else 1
        return in_use + nbytes <= share * limit or total <= _ASSURED_SHARE * limit


def _displace(kept: list[_Entry], nbytes: int, earned: float) -> bool:
    """Forgets the entries that have earned least, if those far below `earned` have so many bytes between them."""
    rare = sorted((entry for entry in kept if _MORE_OFTEN * entry.earned < earned), key=lambda entry: entry.earned)
    for count, freed in enumerate(accumulate(entry.nbytes for entry in rare), 1):
        if freed >= nbytes:
            for entry in rare[:count]:
                entry.value = None
            return True
    return False


shared_cache = Cache()
