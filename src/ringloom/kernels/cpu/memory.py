"""A pool of large buffers. A fresh page costs more than the arithmetic done on it, so freed buffers are used again."""

import ctypes
import math
import mmap
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from ringloom.errors import DeviceError

_SMALL = 1 << 16  # bytes; the system's allocator reuses these well enough
_HUGE_PAGE = 1 << 21
_IDLE_LIMIT = 1 << 30
# Blocks start at different multiples of this many bytes, so that equal positions fall in different cache sets.
_COLOUR_STEP, _COLOURS = 9 * 64, 64


@dataclass(frozen=True)
class _Block:
    mapping: mmap.mmap
    address: int
    size: int


class Pool:
    """Takes no lock, because a lease can end inside any allocation: single list operations are atomic."""

    def __init__(self) -> None:
        self._idle: dict[int, list[_Block]] = defaultdict(list)
        self._idle_bytes = 0
        self.blocks_mapped = 0

    def take(self, size: int) -> _Block:
        step = 1 << (size.bit_length() - 3)
        size = -(-size // step) * step
        try:
            block = self._idle[size].pop()
        except IndexError:
            return self._map(size)
        self._idle_bytes -= size
        return block

    def give(self, block: _Block) -> None:
        if self._idle_bytes + block.size > _IDLE_LIMIT:
            self.release()
        if block.size <= _IDLE_LIMIT:
            self._idle_bytes += block.size
            self._idle[block.size].append(block)

    def release(self) -> None:
        """Returns every idle block to the system."""
        self._idle, self._idle_bytes = defaultdict(list), 0

    def _map(self, size: int) -> _Block:
        alignment = _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE
        colour = self.blocks_mapped % _COLOURS * _COLOUR_STEP
        try:
            mapping = mmap.mmap(-1, size + colour + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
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

    def __del__(self) -> None:
        if self._block is not None:
            self._pool.give(self._block)


def empty(shape: Sequence[int]) -> torch.Tensor:
    words = math.prod(shape)
    if 8 * words < _SMALL:
        return torch.empty(tuple(shape), dtype=torch.int64, device="cpu")
    lease = Lease(words)
    lease.__array_interface__ = {"version": 3, "shape": tuple(shape), "typestr": "=i8", "data": (lease.address, False)}
    return torch.from_numpy(np.asarray(lease))
