"""A pool of large buffers. A fresh page costs more than the arithmetic done on it, so freed memory is used again.

Buffers are cut from large mappings, first fit, and merge with their idle neighbours when they return. So idle memory
serves any size, and keeping it adds little to the peak.
"""

import ctypes
import math
import mmap
import os
import sys
import threading
from bisect import bisect
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ringloom.support import memory
from ringloom.support.arrays import Array, shown
from ringloom.support.errors import DeviceError

_SMALL = 1 << 16  # bytes; the system's allocator reuses these well enough
_HUGE_PAGE = 1 << 21
# The pool gives back what is idle beyond this share of the machine's memory.
IDLE_LIMIT = memory.total() // 4
# A mapping is as large as all the buffers in use, within these limits, unless one buffer needs more.
_LEAST_MAPPING, _MOST_MAPPING = 1 << 23, 1 << 29
# A buffer is whole pages and nine cache lines long, so that equal positions of neighbours fall in different cache sets.
_STAGGER = 9 * 64


class _Block(NamedTuple):
    """Part of the `number`th mapping, which starts at `origin` and lasts as long as any part of it."""

    number: int
    address: int
    size: int
    origin: int
    mapping: mmap.mmap

    def part(self, start: int, stop: int) -> "_Block":
        return _Block(self.number, start, stop - start, self.origin, self.mapping)

    @property
    def stop(self) -> int:
        return self.address + self.size


class Pool:
    """Each change to the idle blocks is one list operation, so an interrupt can at worst lose a block."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._idle: list[_Block] = []  # in order
        self._returned: deque[_Block] = deque()
        self._idle_bytes = 0  # an estimate, which `_trim` corrects
        self._unchecked_bytes = 0  # mapped since the system was last asked for room
        self._mappings = self.bytes_lent = self.bytes_mapped = 0

    def take(self, size: int) -> _Block:
        size += -size % 4096 + _STAGGER
        with self.lock:
            self._merge_returned()
            if (index := next((at for at, block in enumerate(self._idle) if block.size >= size), None)) is None:
                self._idle.append(self._map(size))
                index = len(self._idle) - 1
            block = self._idle[index]
            # A rest that no buffer fits would only lengthen the search.
            size = size if block.size - size >= _SMALL else block.size
            self._idle[index : index + 1] = [block.part(block.address + size, block.stop)] * (block.size > size)
            self._idle_bytes -= size
            self.bytes_lent += size
            return block.part(block.address, block.address + size)

    def give(self, block: _Block) -> None:
        """Never waits, because a lease can end inside any allocation, also one of `take`."""
        self._returned.append(block)
        if self._idle_bytes + block.size * len(self._returned) > IDLE_LIMIT and not self.lock.locked():
            self.release(IDLE_LIMIT)

    def release(self, limit: int = 0) -> None:
        """Returns idle memory to the system, if there is more than `limit`."""
        with self.lock:
            self._merge_returned()
            if self._idle_bytes > limit:
                self._trim(limit * 7 // 8)

    def require(self, nbytes: int, what: str) -> None:
        """Raises `DeviceError` unless the idle blocks and the system have so much between them."""
        self.release(IDLE_LIMIT)
        memory.require(nbytes - self._idle_bytes, what)

    def _merge_returned(self) -> None:
        idle = self._idle
        while self._returned:
            block = self._returned.popleft()
            self._idle_bytes += block.size
            self.bytes_lent -= block.size
            first = last = bisect(idle, block[:2])
            if first and (idle[first - 1].number, idle[first - 1].stop) == block[:2]:
                first, block = first - 1, block.part(idle[first - 1].address, block.stop)
            if last < len(idle) and idle[last][:2] == (block.number, block.stop):
                last, block = last + 1, block.part(block.address, idle[last].stop)
            idle[first:last] = [block]

    def _trim(self, limit: int) -> None:
        """Drops the blocks that first fit would come to last. Their addresses are not used again."""
        self._idle_bytes = sum(block.size for block in self._idle)
        while self._idle_bytes > limit:
            block = self._idle.pop()
            self._idle_bytes -= block.size
            start = block.address + -block.address % mmap.PAGESIZE
            if (length := block.stop - block.stop % mmap.PAGESIZE - start) > 0:
                block.mapping.madvise(mmap.MADV_DONTNEED, start - block.origin, length)

    def _map(self, needed: int, spare: bool = True) -> _Block:
        size = max(needed, _LEAST_MAPPING, min(self.bytes_lent, _MOST_MAPPING) * spare)
        self._unchecked_bytes += size
        try:
            if self._unchecked_bytes >= memory.LARGE:
                # The room has to last until the next time that it is checked.
                self._unchecked_bytes = 0
                memory.require(size + memory.LARGE, "a buffer")
            mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (DeviceError, OSError, OverflowError) as error:
            self._unchecked_bytes = memory.LARGE
            if spare:
                self._trim(0)
                return self._map(needed, spare=False)
            raise DeviceError(
                f"Out of memory: {size / 1e6:,.0f} MB more are not available. Free some, or use a smaller batch."
            ) from error
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        origin = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        self._mappings += 1
        self._idle_bytes += size
        self.bytes_mapped += size
        return _Block(self._mappings, origin + -origin % _HUGE_PAGE, size, origin, mapping)


pool = Pool()
os.register_at_fork(before=pool.lock.acquire, after_in_parent=pool.lock.release, after_in_child=pool.lock.release)


class Lease:
    """At least `words` words at `address`, which return to the pool with the last reference to this object."""

    _block: _Block | None = None
    __array_interface__: dict[str, object]

    def __init__(self, words: int) -> None:
        self._pool, self.words = pool, words
        self._block = pool.take(max(8 * words, _SMALL))
        self.address = self._block.address

    # At exit this module's names may be gone already, so the function is bound here.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._block is not None and not is_finalizing():
            self._pool.give(self._block)


def empty(shape: Sequence[int]) -> Array:
    words = math.prod(shape)
    if 8 * words < _SMALL:
        return shown(np.empty(tuple(shape), np.int64))
    lease = Lease(words)
    lease.__array_interface__ = {"version": 3, "shape": tuple(shape), "typestr": "=i8", "data": (lease.address, False)}
    return shown(np.asarray(lease))
