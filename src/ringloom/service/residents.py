"""The clients whose keys are in memory. The one that has been idle longest makes room for the next."""

import ctypes
import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from ringloom.circuit.server import Server


@dataclass(eq=False)
class _Resident:
    server: Server | None = None
    users: int = 0
    loading: threading.Lock = field(default_factory=threading.Lock)


class Residents:
    """Holds up to `places` servers. At most so many threads may use them, so that an idle one can always make room."""

    def __init__(self, places: int, load: Callable[[str], Server]) -> None:
        self._places, self._load, self._lock = places, load, threading.Lock()
        self._residents: OrderedDict[tuple[str, bytes], _Resident] = OrderedDict()

    def __len__(self) -> int:
        return len(self._residents)

    @contextmanager
    def using(self, name: str, checksum: bytes) -> Iterator[Server]:
        """The server for the keys of that name and content."""
        key = (name, checksum)
        with self._lock:
            if key not in self._residents and len(self._residents) >= self._places:
                self._evict([next(other for other, each in self._residents.items() if not each.users)])
            resident = self._residents.setdefault(key, _Resident())
            self._residents.move_to_end(key)
            resident.users += 1
        try:
            with resident.loading:
                resident.server = resident.server or self._load(name)
            yield resident.server
        finally:
            with self._lock:
                resident.users -= 1

    def keep_only(self, names: Collection[str]) -> None:
        """Drops the idle clients whose keys are gone from the disk."""
        with self._lock:
            if gone := [key for key, each in self._residents.items() if key[0] not in names and not each.users]:
                self._evict(gone)

    def _evict(self, keys: list[tuple[str, bytes]]) -> None:
        for key in keys:
            self._residents.pop(key).server = None
        # A linked program refers to itself, and glibc keeps freed memory for the thread that had it.
        gc.collect()
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
