"""A pool of large buffers. A fresh page costs more than the arithmetic done on it, so freed buffers are used again."""

import ctypes
import math
import mmap
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ringloom import memory
from ringloom.arrays import Array, shown
from ringloom.errors import DeviceError

_SMALL = 1 << 16  # bytes; the system's allocator reuses these well enough
_HUGE_PAGE = 1 << 21
# The pool keeps at most 1.5 GiB of unused blocks.
IDLE_LIMIT = 3 << 29
# Blocks start at different multiples of this many bytes, so that equal positions fall in different cache sets.
_COLOUR_STEP = 9 * 64
# The step is an odd number of cache lines, so this many multiples reach each of the first cache's 64 sets.
_COLOURS = 64


@dataclass(frozen=True)
class _Block:
    mapping: mmap.mmap
    address: int
    size: int


def _size_class(size: int) -> int:
    step = 1 << (size.bit_length() - 4)
    return -(-size // step) * step


class Pool:
    """Takes no lock, because a lease can end inside any allocation: single list operations are atomic."""

    def __init__(self) -> None:
        self._idle: dict[int, list[tuple[float, _Block]]] = defaultdict(list)  # by size, with the time of return
        self._idle_bytes = 0  # an estimate, which `_trim` corrects
        self._unchecked_bytes = 0  # mapped since the system was last asked for room
        self.blocks_mapped = 0

    def take(self, size: int) -> _Block:
        """The smallest idle block that is at most twice too large; among equals the latest, which may be in cache."""
        wanted = candidate = _size_class(size)
        while candidate <= 2 * wanted:
            try:
                _, block = self._idle[candidate].pop()
            except IndexError:
                candidate = _size_class(candidate + 1)
            else:
                self._idle_bytes -= candidate
                return block
        return self._map(wanted)

    def give(self, block: _Block) -> None:
        self._idle[block.size].append((time.monotonic(), block))
        self._idle_bytes += block.size
        if self._idle_bytes > IDLE_LIMIT:
            self._trim(IDLE_LIMIT * 7 // 8)

    def release(self) -> None:
        """Returns every idle block to the system."""
        self._trim(0)

    def require(self, nbytes: int, what: str) -> None:
        """Raises `DeviceError` unless the idle blocks and the system have so much between them."""
        memory.require(nbytes - self._idle_bytes, what)

    def _trim(self, limit: int) -> None:
        """Drops the blocks that have been idle longest."""
        ages = sorted((when, size) for size, blocks in self._idle.copy().items() for when, _ in blocks.copy())
        total = sum(size for _, size in ages)
        for _, size in ages:
            if total > limit:
                del self._idle[size][:1]
                total -= size
        self._idle_bytes = total

    def _map(self, size: int) -> _Block:
        alignment = _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE
        colour = self.blocks_mapped % _COLOURS * _COLOUR_STEP
        self._unchecked_bytes += size
        try:
            if self._unchecked_bytes >= memory.LARGE:
                # The room has to last until the next time that it is checked.
                self._unchecked_bytes = 0
                memory.require(size + memory.LARGE, "a buffer")
            mapping = mmap.mmap(-1, size + colour + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (DeviceError, OSError, OverflowError) as error:
            if self._idle_bytes:
                self.release()
                return self._map(size)
            raise DeviceError(
                f"Out of memory: {size / 1e6:,.0f} MB more are not available. Free some, or use a smaller batch."
            ) from error
        start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        skipped = -start % alignment
        if size >= _HUGE_PAGE:
            # Whole huge pages only, so that the tail does not make a mostly unused one resident.
            with suppress(AttributeError, OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE, skipped, size // _HUGE_PAGE * _HUGE_PAGE)
        self.blocks_mapped += 1
        return _Block(mapping, start + skipped + colour, size)


pool = Pool()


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
