"""The canonical embedding as a product of a few sparse matrices (Chen, Chillotti and Song 2019).

For n slots it is log2(n) layers of butterflies on coefficients in bit-reversed order. A stage merges several layers.
Every stage is unitary, and the order of the coefficients never matters, since the inverse undoes it.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks.algorithms.diagonals import Split, terms_of
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.encoding import Slots
from ringloom.support.arrays import Array
from ringloom.support.bits import ceil_log2


@dataclass(frozen=True, eq=False)
class FourierStage(BlockMatrix):
    """One stage, with complex diagonals. Every bootstrap uses it, so its encoding is worth keeping."""

    is_real = False


def _butterflies(layer: int, period: int, inverse: bool) -> dict[int, Slots]:
    """By shift, the diagonals of (u, v) → (u + ω·v, u - ω·v) / √2 on slots 2^layer apart, or of its inverse."""
    half = 1 << layer
    exponents = np.array([pow(5, j, 8 * half) for j in range(half)])
    roots, ones, zeros = np.exp(0.25j * np.pi * exponents / half), np.ones(half), np.zeros(half)
    if inverse:
        pairs = {0: (ones, -roots.conj()), -half: (ones, zeros), half: (zeros, roots.conj())}
    else:
        pairs = {0: (ones, -roots), -half: (roots, zeros), half: (zeros, ones)}
    return {shift: np.tile(np.concatenate(pair), period // (2 * half)) / 2**0.5 for shift, pair in pairs.items()}


@dataclass(frozen=True)
class _Layers:
    """The `Formula` of a stage. A planner prices many stages, and needs the diagonals of none."""

    layers: range
    wraps: bool
    slots: int
    inverse: bool
    mask: int | None
    grain = 1

    @property
    def period(self) -> int:
        return self.slots if self.mask else 1 << self.layers.stop if self.layers else 1

    @property
    def shifts(self) -> range:
        stride, width = 1 << self.layers.start, 1 << self.layers.stop
        return range(0 if self.wraps else stride - width, width, stride) if self.layers else range(1)

    @cached_property
    def _by_shift(self) -> dict[int, Slots]:
        width = 1 << self.layers.stop if self.layers else 1
        merged = {0: np.ones(width, np.complex128)}
        for layer in reversed(self.layers) if self.inverse else self.layers:
            product: dict[int, Slots] = {}
            for outer, factor in _butterflies(layer, width, self.inverse).items():
                for inner, diagonal in merged.items():
                    shift = (outer + inner) % width if self.wraps else outer + inner
                    product[shift] = product.get(shift, 0) + factor * np.roll(diagonal, outer)
            merged = product
        return merged

    def diagonals(self, arguments: NDArray[np.int64]) -> Slots:
        """For rows of a shift and its giant step."""
        rows = []
        for shift, giant in arguments.tolist():
            row = np.resize(self._by_shift[shift], self.period)
            if self.mask:
                row = row * np.roll(np.arange(self.slots) < self.mask, 0 if self.inverse else shift)
            rows.append(np.roll(row, -giant))
        return np.stack(rows)

    def to_tensors(self) -> dict[str, Array]:
        return {"layers": np.array([self.layers.start, self.layers.stop, self.wraps, self.inverse, self.mask or 0])}


def stage(layers: range, period: int, slots: int, inverse: bool, masked: bool) -> FourierStage:
    """These layers of the embedding of values that repeat every `period` slots.

    With `masked`, it reads only the first period of its input; the inverse writes only the first of its output.
    """
    return _stage(_Layers(layers, period == 1 << layers.stop, slots, inverse, period if masked else None))


@lru_cache(maxsize=256)
def _stage(formula: _Layers) -> FourierStage:
    shifts = np.array(formula.shifts)
    # A giant step costs about four baby steps.
    baby_steps = 1 << (ceil_log2(len(shifts)) + 2) // 2
    terms = terms_of(shifts, Split(baby_steps << formula.layers.start, 0, chained=True), formula.slots)
    arguments = np.stack([shifts, terms[terms[:, 4].argsort(), 1]], 1)
    return FourierStage(1, 1, terms, arguments, chained=True, formula=formula)


@lru_cache(maxsize=64)
def first_stage(start: int, period: int, slots: int, masked: bool) -> FourierStage:
    """The inverse of all layers from `start` on, in baby steps alone. Those past the period are the trace."""
    formula = _Layers(range(start, ceil_log2(period)), True, slots, True, period if masked else None)
    span, own = max(period, 1 << start), formula.shifts
    terms = [(0, 0, 0, shift, number) for number, first in enumerate(own) for shift in range(first, slots, span)]
    return FourierStage(1, 1, np.array(terms), np.array([(shift, 0) for shift in own]), formula=formula)
