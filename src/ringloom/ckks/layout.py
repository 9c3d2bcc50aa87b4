"""Where each element of a tensor lies among the slots of its ciphertexts.

A layout gives every bit of the slot number a meaning, after Fhelipe (Krastev et al. 2024), so that reshapes,
transposes and strides move no data. It describes positions only, and holds no weights.
"""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ringloom.ckks.digits import Digits
from ringloom.storage.fields import Fields
from ringloom.support.errors import FormatError

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

MAX_BITS = 16
MAX_SLOTS = 2**31
"""The most slots, over all its ciphertexts, that a layout read from a file may span."""

# A long index is looked up so many bits at a time.
_TABLE_BITS = 12
_RUN = re.compile(r"(copy|gap)\*(\d{1,5})|([^\d ])(\d\d?)(?::(\d\d?))?")
_TEXT = re.compile(rf"(?:gathered )?([\dx]{{0,300}})\[((?:(?:{_RUN.pattern}) ?){{0,{MAX_BITS}}})\](?: in \d+)?")


class IndexBit(NamedTuple):
    """Bit number `place` of the index along `axis` of a layout's view."""

    axis: int
    place: int


Bit = IndexBit | Literal["copy", "gap"]
"""Two slots that differ in a "copy" bit hold the same element. A slot with a "gap" bit set is unused."""

Gather = tuple[tuple[int, ...] | None, ...]


@dataclass(frozen=True)
class Layout:
    """A tensor of `shape`, read row-major as one of shape `view`, in `count` ciphertexts.

    `bits[k]` is the meaning of bit k of the slot number. The pattern repeats every `period` slots, so it serves every
    ring with at least that many. The index bits that `bits` leaves out number the ciphertexts, row-major over the axes.

    `gather`, where given, has an entry for each axis of `shape`: None, or the indices to take along that axis before
    the tensor is read as `view`. An index may repeat, and -1 leaves its slots unused.

    With `digits`, all of this describes the tensor of their entries, which has one more axis than `shape`.
    """

    shape: tuple[int, ...]
    view: tuple[int, ...]
    bits: tuple[Bit, ...]
    gather: Gather = ()
    digits: Digits | None = None

    @classmethod
    def row_major(cls, shape: tuple[int, ...], slots: int) -> "Layout":
        """The flattened tensor in order: repeated when it is small, and cut into ciphertexts when it is large."""
        size = math.prod(shape)
        return cls(shape, (size,), tuple(IndexBit(0, place) for place in range(min(width(size), width(slots)))))

    @property
    def entries(self) -> "Layout":
        """The layout of the tensor that is really packed: that of the digits' entries, or without digits this one."""
        return self._of_digits or self

    @cached_property
    def _of_digits(self) -> "Layout | None":
        return None if self.digits is None else replace(self, shape=(*self.shape, self.digits.size), digits=None)

    @property
    def period(self) -> int:
        return 1 << len(self.bits)

    @cached_property
    def grid(self) -> tuple[int, ...]:
        """The number of ciphertexts along each axis of `view`."""
        return tuple(_count_below(size, self._outer_places(axis)) for axis, size in enumerate(self.view))

    @property
    def count(self) -> int:
        """The number of ciphertexts."""
        if self.digits and self.digits.factors:
            return math.prod(self.grid[:-1]) * sum(self.digits.factors)
        return math.prod(self.grid)

    @cached_property
    def copies(self) -> int:
        """The "copy" bits, as a mask on the slot number."""
        return sum(1 << number for number, bit in enumerate(self.bits) if bit == "copy")

    @cached_property
    def _steps(self) -> list[list[int]]:
        """For each axis of `view`, what each bit of its index adds to an element's position."""
        steps = []
        for axis, size in enumerate(self.view):
            stride = self.period * math.prod(self.grid[axis + 1 :])
            own = {place: stride << rank for rank, place in enumerate(self._outer_places(axis))}
            steps.append([own.get(at) or 1 << self.bits.index(IndexBit(axis, at)) for at in range(width(size))])
        return steps

    @property
    def offsets(self) -> tuple[Integers, ...]:
        """For each axis of `view`, what each index adds to an element's position: ciphertext · period + slot."""
        return tuple(_sums_of_bits(steps, size) for steps, size in zip(self._steps, self.view, strict=True))

    def positions_of(self, elements: Integers) -> Integers:
        """`positions()[elements]`, in time that does not grow with the tensor."""
        positions = np.zeros_like(elements)
        for size, steps in zip(reversed(self.view), reversed(self._steps), strict=True):
            if size > 1:
                rest = elements // size
                index, elements = elements - rest * size, rest
                for start in range(0, len(steps), _TABLE_BITS):
                    table = _sums_of_bits(steps[start : start + _TABLE_BITS], 1 << _TABLE_BITS)
                    positions += table[index >> start & len(table) - 1]
        return positions

    def positions(self) -> Integers:
        """The position of the first copy of each element of `view`, in row-major order."""
        positions = np.zeros(1, np.int64)
        for offset in self.offsets:
            positions = np.add.outer(positions, offset).ravel()
        return positions

    def sources(self) -> Integers:
        """For each element of `view`, its row-major index in the tensor, or -1."""
        sources = np.arange(math.prod(self.shape)).reshape(self.shape)
        for axis, indices in enumerate(self.gather):
            if indices is not None:
                padding = [(0, int(other == axis)) for other in range(sources.ndim)]
                sources = np.pad(sources, padding, constant_values=-1).take(indices, axis)
        return sources.ravel()

    @cached_property
    def elements(self) -> Integers:
        """[count, period]: the row-major index of the element in each slot, or -1 where the slot is unused."""
        elements = np.full(self.count * self.period, -1)
        elements[self.positions()] = self.sources()
        return elements.reshape(self.count, self.period)[:, np.arange(self.period) & ~self.copies]

    @cached_property
    def originals(self) -> Integers:
        """[count, period]: a number that a slot has in common with its copies and no other slot, used or not."""
        slots = np.arange(self.count * self.period).reshape(self.count, self.period) & ~self.copies
        return np.where(self.elements >= 0, self.elements, math.prod(self.shape) + slots)

    def pack(self, values: ArrayLike, slots: int | None = None, unused: float = 0.0) -> Floats:
        """[*leading, *shape] to [*leading, count, slots]. Without `slots`, one period."""
        values = np.asarray(values, np.float64)
        leading = values.shape[: values.ndim - len(self.shape)]
        if self.digits is not None:
            packed = self.entries.pack(self.digits.encode(values), slots)
            if self.digits.factors:
                packed = self.digits.factorise(packed.reshape(*leading, -1, self.grid[-1], packed.shape[-1]))
            return packed.reshape(*leading, self.count, -1)
        flat = np.concatenate([values.reshape(*leading, -1), np.full((*leading, 1), unused)], axis=-1)
        packed = flat[..., self.elements]
        return packed if slots is None else np.tile(packed, slots // self.period)

    def unpack(self, slots: ArrayLike) -> Floats:
        """[*leading, count, at least a period] to [*leading, *shape]. An element that `gather` leaves out is zero."""
        slots = np.asarray(slots, np.float64)
        leading = slots.shape[:-2]
        values = slots[..., : self.period].reshape(*leading, -1)[..., self.positions()]
        if self.gather:
            gathered, values = values, np.zeros((*leading, math.prod(self.shape) + 1))
            values[..., self.sources()] = gathered
            values = values[..., :-1]
        return values.reshape((*leading, *self.shape))

    def to_json(self) -> dict[str, Any]:
        return {
            "shape": list(self.shape),
            "view": list(self.view),
            "bits": [list(bit) if isinstance(bit, IndexBit) else bit for bit in self.bits],
            "gather": [None if indices is None else list(indices) for indices in self.gather],
        } | ({"digits": self.digits.to_json()} if self.digits else {})

    @classmethod
    def from_json(cls, fields: Fields) -> "Layout":
        """Reads what `to_json` wrote, from a source that is not trusted. Raises `FormatError`."""
        shape, view = (fields[name].shape(MAX_SLOTS, least_size=1) for name in ("shape", "view"))
        digits = Digits.from_json(fields["digits"]) if "digits" in fields.members() else None
        shape += (digits.size,) if digits else ()
        bits = tuple(_read_bit(entry, view) for entry in fields["bits"].entries(most=MAX_BITS))
        index_bits = [bit for bit in bits if isinstance(bit, IndexBit)]
        if len(set(index_bits)) < len(index_bits):
            fields["bits"].refuse("a list that names no index bit twice")
        entries = fields["gather"].entries(most=len(shape))
        if entries and len(entries) != len(shape):
            fields["gather"].refuse("empty, or a list with an entry for each axis")
        gather = tuple(e.integers(-1, size - 1) if e else None for e, size in zip(entries, shape, strict=False))
        gathered = [size if indices is None else len(indices) for indices, size in zip(gather, shape, strict=False)]
        if math.prod(view) != math.prod(gathered or shape):
            fields["view"].refuse(f"a shape of {math.prod(gathered or shape)} elements")
        layout = cls(shape, view, bits, gather)
        # Gathers apply one axis at a time, so this bounds every array on the way too.
        if max(layout.count * layout.period, math.prod(map(max, shape, gathered))) > MAX_SLOTS:
            fields.refuse(f"a layout of at most {MAX_SLOTS} slots")
        if digits is None:
            return layout
        if len(digits.units) not in (0, 1, math.prod(shape[-2:-1])):
            fields["digits"].refuse("digits with one unit, or one for each column")
        whole_axis = view[-1:] == (digits.size,) and not gather
        if digits.factors and not (whole_axis and layout.grid[-1] <= math.prod(digits.factors) <= 4 * layout.grid[-1]):
            fields["digits"].refuse("digits whose factors number the ciphertexts of the last axis")
        return replace(layout, shape=shape[:-1], digits=digits)

    def __str__(self) -> str:
        """The view, then the slot number's bits from high to low: `16x32x32[a3:0 b4:0 c4:0]`."""
        runs: list[list[Bit]] = []
        for bit in reversed(self.bits):
            follows = IndexBit(bit.axis, bit.place + 1) if isinstance(bit, IndexBit) else bit
            if runs and runs[-1][-1] == follows:
                runs[-1].append(bit)
            else:
                runs.append([bit])
        text = "x".join(map(str, self.view)) + "[" + " ".join(map(_name_run, runs)) + "]"
        return ("gathered " if self.gather else "") + text + (f" in {self.count}" if self.count > 1 else "")

    @classmethod
    def parse(cls, text: str, shape: tuple[int, ...], gather: Gather = (), digits: Digits | None = None) -> "Layout":
        """The layout that prints as `text`, for a tensor of `shape`. Raises `FormatError`."""
        if (whole := _TEXT.fullmatch(text)) is None:
            raise FormatError(f"{text[:80]!r} is not a layout, such as 16x32[a3:0 b4:0].")
        bits: list[Any] = []
        for filler, count, axis, high, low in _RUN.findall(whole[2]):
            places = range(int(high or 0), int(low or high or 0) - 1, -1)
            bits += [filler] * width(int(count)) if filler else [[ord(axis) - ord("a"), place] for place in places]
        view: list[Any] = [int(size) for size in re.findall(r"\d+", whole[1])]
        tables: list[Any] = [indices and list(indices) for indices in gather]
        fields = {"shape": list(shape), "view": view, "bits": bits[::-1], "gather": tables}
        return cls.from_json(Fields(fields | ({"digits": digits.to_json()} if digits else {}), text))

    @property
    def is_full(self) -> bool:
        """Whether every slot holds an element."""
        padded = any(indices and min(indices) < 0 for indices in self.gather)
        return not padded and math.prod(self.view) << self.copies.bit_count() == self.count * self.period

    def __getstate__(self) -> dict[str, object]:
        return {"shape": self.shape, "view": self.view, "bits": self.bits, "gather": self.gather, "digits": self.digits}

    def _outer_places(self, axis: int) -> list[int]:
        return [place for place in range(width(self.view[axis])) if (axis, place) not in self.bits]


def width(size: int) -> int:
    """The number of bits in an index below `size`."""
    return (size - 1).bit_length()


def _sums_of_bits(steps: list[int], count: int) -> Integers:
    """For each number of `len(steps)` bits below `count`, the sum of the steps of the bits that it has set."""
    sums = np.zeros(1, np.int64)
    for step in steps:
        sums = np.concatenate([sums, sums[: count - len(sums)] + step])
    return sums


def _count_below(size: int, places: list[int]) -> int:
    """How many indices below `size` have no bit outside `places`."""
    largest = rank = 0
    for number, place in reversed(list(enumerate(places))):
        if largest | (1 << place) < size:
            largest, rank = largest | (1 << place), rank | (1 << number)
    return rank + 1


def _name_run(run: list[Bit]) -> str:
    first, last = run[0], run[-1]
    if isinstance(first, IndexBit) and isinstance(last, IndexBit):
        return chr(ord("a") + first.axis) + (f"{first.place}:{last.place}" if len(run) > 1 else str(first.place))
    return f"{first}*{1 << len(run)}"


def _read_bit(fields: Fields, view: tuple[int, ...]) -> Bit:
    if isinstance(fields.value, str):
        return "copy" if fields.choice(("copy", "gap")) == "copy" else "gap"
    axis_field, place_field = fields.entries(2, 2)
    axis = axis_field.integer(0, len(view) - 1)
    return IndexBit(axis, place_field.integer(0, width(view[axis]) - 1))
