"""The values of a map's diagonals, gathered from its weights when they are asked for.

A slot of a diagonal joins an element of the result, its row, to an element of the operand, its column. Whether the
map has an entry there, and where that entry's weight lies, both follow from sums f(row) + g(column). So each slot of
either layout gets its few numbers once, and a generated loop adds them up and gathers the weights.

A circuit stores weights and no diagonals, so the time of a build follows the size of the tensors and the number of
diagonals, not the number of entries. Weights stay in the narrowest of float16, float32 and float64 that holds them
exactly. A batch norm or a change of units becomes a float64 factor for each row or column, so folding it rounds no
weight. Only a map that is merged with another gets new weights, in float64. Equal diagonals, such as those of the inner
tiles of a large image, are encoded once.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ringloom.ckks.layout import MAX_BITS, Floats, Integers, Layout
from ringloom.compile.tensor.maps.blocks import Block, Convolution, Dense, Identity, Ones, Sparse
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.kernels.cpu.gathering import Gatherer, Separable

MAX_SLOTS = 1 << 28
"""The most slots, over all its ciphertexts, that either side of a formula may span."""
# A sparse block with no more places than this is spread out, as a gather is much faster than a search.
_SPREAD_BELOW = 1 << 20

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class MapFormula:
    """The diagonals of `core` from `source` to `target`. Each is named by (output, giant, input, baby).

    Its slot j multiplies slot j − baby of that input, and lands in slot j + giant of that output.
    """

    core: LinearMap
    source: Layout
    target: Layout
    period: int
    grain: int

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def diagonals(self, arguments: Integers) -> Floats:
        outputs, giants, inputs, babies = arguments.T
        ends, starts = giants % self.target.period // self.grain, -babies % self.source.period // self.grain
        return self._gatherer((outputs, ends), (inputs, starts), self.period // self.grain)

    def kinds(self, arguments: Integers) -> Integers:
        """A number for each diagonal. Two with the same number are equal, as those of a convolution's inner tiles are.

        They have the same steps, ciphertexts whose numbers differ by constants only, and the same sums of those.
        """
        outputs, giants, inputs, babies = arguments.T
        factors, *sums = self._sums()
        key = [giants, babies]
        for side, numbers in enumerate((outputs, inputs)):
            tables: list[Any] = [each[side] for each in (factors, *sums)]
            used = tables[0] != 0
            shapes = [number_rows(tables[0]), *(number_rows((table - table[:, :1]) * used) for table in tables[1:])]
            key.append(number_rows(np.stack(shapes, 1))[numbers])
        key += [each.rows[outputs, 0] + each.columns[inputs, 0] for each in sums]
        order = np.lexsort(key)
        kinds = np.empty(len(arguments), np.int64)
        kinds[order] = np.diff(np.stack(key)[:, order], prepend=0).any(0).cumsum()
        return kinds

    @cached_property
    def _gatherer(self) -> Gatherer:
        factors, *sums = self._sums()
        return Gatherer(factors, sums)

    def _sums(self) -> list[Separable]:
        """The factors, then the limits, then the weights, each with its numbers as [ciphertext, run]."""
        core = self.core
        rows, columns = (x.elements[:, :: self.grain] for x in (self.target, self.source))
        down, across = (rows >= 0) * float(core.gain), (columns >= 0) * 1.0
        sums = []
        # Where the operand has copies, a slot of the result reads the one that agrees with it in those bits.
        if copies := self.source.copies & (self.target.period - 1) & -self.grain:
            ends, starts = (
                np.broadcast_to((np.arange(x.shape[1]) * self.grain) & copies, x.shape) for x in (rows, columns)
            )
            sums.append(Separable(ends, -starts, 1))
        for inputs, outputs, block in core.factors:
            if not isinstance(block, Ones):
                own = _index(rows, core.output_shape, outputs), _index(columns, core.input_shape, inputs)
                for each in _sums_of(block, *own):
                    if each.limit is None and each.weights is None:
                        down, across = down * each.rows, across * each.columns
                    else:
                        sums.append(each)
        return [Separable(down, across), *sorted(sums, key=lambda each: each.limit is None)]

    def takes(self, arguments: Array) -> bool:
        """Whether these are the names of diagonals."""
        if (arguments.dtype, arguments.shape[1:]) != (np.int64, (4,)):
            return False
        return bool(((arguments[:, ::2] >= 0) & (arguments[:, ::2] < (self.target.count, self.source.count))).all())

    def to_tensors(self) -> dict[str, torch.Tensor]:
        """The formula as named plain tensors, which `from_tensors` reads."""
        text = f"{self.source}\n{self.target}".encode()
        layouts = torch.tensor(list(text), dtype=torch.uint8)
        return self.core.to_tensors() | {"layouts": layouts, "runs": torch.tensor([self.period, self.grain])}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, torch.Tensor]) -> "MapFormula":
        """Raises as `LinearMap.from_tensors` does."""
        core, (period, grain) = LinearMap.from_tensors(tensors), tensors["runs"].tolist()
        before, after = tensors["layouts"].numpy().tobytes().decode().split("\n")
        source, target = Layout.parse(before, core.input_shape), Layout.parse(after, core.output_shape)
        if not all(type(size) is int and size > 0 and size.bit_count() == 1 for size in (period, grain)):
            raise ValueError("the period of its diagonals is not a power of two")
        if not grain <= period <= 1 << MAX_BITS or max(x.count * x.period for x in (source, target)) > MAX_SLOTS:
            raise ValueError("its diagonals span too many slots")
        return cls(core, source, target, period, grain)


def _sums_of(block: Block, rows: Integers, columns: Integers) -> Iterator[Separable]:
    if isinstance(block, Identity):
        yield Separable(rows, -columns, 1)
    elif isinstance(block, Sparse):
        yield from _sparse_sums(block, rows, columns)
    elif isinstance(block, Dense):
        yield Separable(rows * block.shape[1], columns, None, block.matrix.numpy().ravel())
        yield _scales(block, rows, columns)
    elif isinstance(block, Convolution):
        to, *ends = np.unravel_index(rows, block.output_shape)
        source, *starts = np.unravel_index(columns, block.input_shape)
        channels, per_group = block.weight.shape[:2]
        down, across = to * per_group, source % per_group
        if block.groups > 1:
            yield Separable(to // (channels // block.groups), -(source // per_group), 1)
        for side, (end, start) in enumerate(zip(ends, starts, strict=True)):
            taps, dilation = block.weight.shape[2 + side], block.dilation[side]
            first = end * block.stride[side] - block.padding[side]
            if dilation > 1:
                yield Separable(first % dilation, -(start % dilation), 1)
            yield Separable(-(first // dilation), start // dilation, taps)
            down, across = down * taps - first // dilation, across * taps + start // dilation
        yield Separable(down, across, None, block.weights.numpy().ravel())
        yield _scales(block, to, source)


def _scales(block: Dense | Convolution, rows: Integers, columns: Integers) -> Separable:
    pairs = (block.row_scale, rows), (block.column_scale, columns)
    down, across = (np.ones(1) if scale is None else scale.numpy()[index] for scale, index in pairs)
    return Separable(down, across)


def _sparse_sums(block: Sparse, rows: Integers, columns: Integers) -> Iterator[Separable]:
    height, width = block.shape
    own_rows, own_columns, values = (part.numpy() for part in block.entries())
    first = np.full(height, width)
    last = np.full(height, -1)
    factors = np.zeros(height)
    np.minimum.at(first, own_rows, own_columns)
    np.maximum.at(last, own_rows, own_columns)
    keys = own_rows * width + own_columns
    if np.count_nonzero(last >= 0) == block.count:
        factors[own_rows] = values
        yield Separable(-first[rows], columns, 1)
        yield Separable(factors[rows], np.ones(1))
    elif height * width <= _SPREAD_BELOW:
        spread = np.zeros(height * width)
        spread[keys] = values
        yield Separable(rows * width, columns, None, spread)
    else:
        order = np.argsort(keys)
        yield Separable(-first[rows], columns, width)
        yield Separable(last[rows], -columns, width)
        yield Separable(rows * width, columns, None, values[order], keys[order])


def _index(elements: Integers, shape: tuple[int, ...], axes: Sequence[int]) -> Integers:
    """The row-major index of each element over some axes. An unused slot, at −1, counts as the last element."""
    index = np.zeros_like(elements)
    for axis in axes:
        index = index * shape[axis] + elements // math.prod(shape[axis + 1 :]) % shape[axis]
    return index


def number_rows(rows: Array) -> Integers:
    """Equal numbers for equal rows."""
    seen: dict[bytes, int] = {}
    return np.array([seen.setdefault(hashlib.sha256(row.tobytes()).digest(), len(seen)) for row in rows], np.int64)
