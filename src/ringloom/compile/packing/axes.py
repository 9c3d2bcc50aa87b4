"""Which axes of a tensor the axes of its layout's view belong to."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ringloom.ckks.layout import Bit, IndexBit, Layout, width
from ringloom.support.bits import is_power_of_two

Places = tuple[int | None, ...]
"""For each bit of an index from the lowest, its bit of the slot number, or None if it numbers ciphertexts."""


@dataclass(frozen=True)
class Axes:
    """A layout whose view is cut wherever the tensor's axes allow, and the tensor axes that each view axis spans."""

    layout: Layout
    owners: tuple[frozenset[int], ...]

    def within(self, axes: Sequence[int]) -> list[int] | None:
        """The view axes that make up the tensor's `axes`, in that order, or None if the view does not part them."""
        own = frozenset(axes)
        touched = [view_axis for view_axis, owners in enumerate(self.owners) if owners & own]
        if not all(self.owners[view_axis] <= own for view_axis in touched):
            return None
        if list(axes) != sorted(axes) and any(len(self.owners[view_axis]) > 1 for view_axis in touched):
            return None
        return sorted(touched, key=lambda view_axis: axes.index(min(self.owners[view_axis])))

    def places(self, view_axis: int) -> Places:
        bits = self.layout.bits
        wanted = (IndexBit(view_axis, place) for place in range(width(self.layout.view[view_axis])))
        return tuple(bits.index(bit) if bit in bits else None for bit in wanted)

    def digits(self, view_axes: Sequence[int]) -> list[tuple[int, Places]]:
        """The size and places of each digit of the index over `view_axes`, lowest first, in a canonical form."""
        digits: list[tuple[int, Places]] = []
        for view_axis in reversed(view_axes):
            size, places = digits.pop() if digits and is_power_of_two(digits[-1][0]) else (1, ())
            digits.append((size * self.layout.view[view_axis], places + self.places(view_axis)))
        return digits

    def numbers(self, view_axes: Collection[int]) -> set[int]:
        """The bits of the slot number that `view_axes` take."""
        return {number for view_axis in view_axes for number in self.places(view_axis) if number is not None}

    def is_padded(self, view_axis: int) -> bool:
        return self.layout.grid[view_axis] << len(self.numbers([view_axis])) != self.layout.view[view_axis]


def split_view(layout: Layout) -> Axes:
    """Cuts the view of a layout without a gather at the borders between the tensor's axes. No element moves."""
    return _split(layout.shape, layout.view, layout.bits)


@lru_cache(maxsize=1024)
def _split(shape: tuple[int, ...], whole: tuple[int, ...], bits: tuple[Bit, ...]) -> Axes:
    """Takes the parts of a layout, so that the cache does not keep its tables alive."""
    spans = _spans(shape)
    view: list[int] = []
    owners: list[frozenset[int]] = []
    renamed: dict[Bit, Bit] = {"copy": "copy", "gap": "gap"}
    for axis, (stride, end) in enumerate(_spans(whole)):
        size = whole[axis]
        cuts = {low // stride for low, _ in spans if low % stride == 0 and end % low == 0}
        borders = sorted({1, size} | set(filter(is_power_of_two, cuts)), reverse=True)
        for high, low in itertools.pairwise(borders):
            for place in range(width(high // low)):
                renamed[IndexBit(axis, width(low) + place)] = IndexBit(len(view), place)
            view.append(high // low)
            overlaps = (max(start, low * stride) < min(stop, high * stride) for start, stop in spans)
            owners.append(frozenset(owner for owner, overlap in enumerate(overlaps) if overlap))
    return Axes(Layout(shape, tuple(view), tuple(renamed[bit] for bit in bits)), tuple(owners))


def trimmed(bits: Iterable[Bit]) -> tuple[Bit, ...]:
    """Without the bits above the last index bit: the pattern repeats from there."""
    kept = list(bits)
    while kept and not isinstance(kept[-1], IndexBit):
        kept.pop()
    return tuple(kept)


def _spans(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """The row-major stride of each axis, and that stride times its size."""
    return [(math.prod(shape[axis + 1 :]), math.prod(shape[axis:])) for axis in range(len(shape))]
