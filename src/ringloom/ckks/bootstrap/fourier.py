"""The canonical embedding as a product of a few sparse matrices (Chen, Chillotti and Song 2019).

For n slots it is log2(n) layers of butterflies on coefficients in bit-reversed order. A stage merges several layers.
Every stage is unitary, and the order of the coefficients never matters, since the inverse undoes it.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ringloom.ckks.algorithms.diagonals import Split, arrange
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.encoding import Slots
from ringloom.support.bits import ceil_log2


@dataclass(frozen=True, eq=False)
class FourierStage(BlockMatrix):
    """One stage, with complex diagonals. Every bootstrap uses it, so its encoding is worth keeping."""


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


@lru_cache(maxsize=64)
def stage(layers: range, period: int, slots: int, inverse: bool, masked: bool) -> FourierStage:
    """These layers of the embedding of values that repeat every `period` slots.

    With `masked`, it reads only the first period of its input; the inverse writes only the first of its output.
    """
    width = 1 << layers.stop
    merged = {0: np.ones(width, np.complex128)}
    for layer in reversed(layers) if inverse else layers:
        product: dict[int, Slots] = {}
        for outer, factor in _butterflies(layer, width, inverse).items():
            for inner, diagonal in merged.items():
                shift = (outer + inner) % period if width == period else outer + inner
                product[shift] = product.get(shift, 0) + factor * np.roll(diagonal, outer)
        merged = product
    if masked:
        mask = np.arange(slots) < period
        merged = {k: np.tile(row, slots // width) * np.roll(mask, 0 if inverse else k) for k, row in merged.items()}
    # A giant step costs about four baby steps.
    baby_steps = 1 << (ceil_log2(len(merged)) + 2) // 2
    matrix = arrange(merged, Split(baby_steps << layers.start, 0, chained=True), slots)
    return FourierStage(1, 1, matrix.terms, matrix.values, chained=True)
