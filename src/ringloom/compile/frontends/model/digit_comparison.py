"""Compares numbers that come in digits with constants, exactly.

Whether a digit exceeds a threshold's digit, and whether it reaches it, are single entries of what the client sent. Two
runs of digits then join as gt = gt_high + eq_high · gt_low, so d digits take log₂ d levels.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringloom.ckks.digits import Digits
from ringloom.compile.tensor.emitter import Traced
from ringloom.compile.tensor.maps.blocks import Identity, Sparse
from ringloom.compile.tensor.maps.constructors import make_map
from ringloom.compile.tensor.maps.linear_map import Factor, Stride

# Up to this many comparisons, each column's thresholds are padded to one length. Few diagonals then serve them all.
PADDED_UP_TO = 2**15


class Comparison(NamedTuple):
    """Whether the elements of an input at the row-major `places` exceed the `thresholds`, or if `negated`, do not.

    With `bits`, 32 or 64, the comparison has to be exact on the input rounded to a float of that width.
    """

    position: int
    places: Tensor
    thresholds: Tensor
    negated: bool = False
    bits: int = 0


def ones_at(shape: tuple[int, int], rows: object, columns: object) -> Sparse:
    """A matrix with ones at these rows and columns."""
    down, across = torch.as_tensor(rows), torch.as_tensor(columns)
    return Sparse(shape, down, across, torch.ones(len(down), dtype=torch.float64))


def exceeds_in_digits(entries: Traced, digits: Digits, comparison: Comparison) -> Traced:
    """1 where an element exceeds its threshold and else 0, from the `entries` that encode the input's digits.

    If all rows are compared alike, they stay an axis of their own, so that they can be shown to be independent.
    """
    _, places, thresholds, *_ = comparison
    numbers = math.prod(entries.shape[:-1])
    rows = entries.shape[0] if entries.ndim > 1 else 1
    if places.shape[:1] == (rows,):
        within_row = places.reshape(rows, -1) - torch.arange(rows)[:, None] * (numbers // rows)
        if not all((each == each[0]).all() for each in (within_row, thresholds.reshape(rows, -1))):
            rows = 1
    else:
        rows = 1
    columns, bounds = (each.reshape(rows, -1)[0].double().numpy() for each in (places, thresholds))
    if digits.bits == 32:
        with np.errstate(over="ignore"):
            nearest = bounds.astype(np.float32)
        bounds = np.where(nearest > bounds, np.nextafter(nearest, np.float32(-np.inf)), nearest).astype(np.float64)
    distinct, which = np.unique(np.stack([columns, bounds], 1), axis=0, return_inverse=True)
    table = entries.reshape((rows, numbers // rows, digits.size))
    result, places_in_result = _distinct(table, digits, distinct[:, 0].astype(np.int64), distinct[:, 1])
    spread = ones_at((len(columns), math.prod(result.shape[1:])), torch.arange(len(columns)), places_in_result[which])
    factors = [Factor((0,), (0,), Identity(rows)), Factor((1, 2), (1,), spread)]
    return result.linear(make_map(result.shape, (rows, len(columns)), factors)).reshape(places.shape)


def _distinct(table: Traced, digits: Digits, columns: np.ndarray, bounds: np.ndarray) -> tuple[Traced, np.ndarray]:
    """Compares sorted columns with their bounds. Gives a tensor of three axes, and each result's place in a row."""
    rows, width, size = table.shape
    ranks = np.arange(len(columns)) - np.searchsorted(columns, columns)
    longest = int(ranks.max()) + 1
    is_padded = rows * width * longest <= PADDED_UP_TO or width * longest == len(columns)
    shape = (rows, width, longest) if is_padded else (rows, 1, len(columns))
    places = columns * longest + ranks if is_padded else np.arange(len(columns))
    split = digits.split(bounds).astype(int)

    # `both` gets two leading axes: first "is greater" and "is equal", and then the digits from the highest down.
    stack = (2, digits.places)
    size_of_row = math.prod(shape[1:])
    first = (columns * size)[:, None] + np.arange(digits.places) * digits.radix
    greater = places[:, None] + np.arange(digits.places) * size_of_row
    equal = greater + digits.places * size_of_row
    can_exceed, can_fall_short = split < digits.radix - 1, split > 0
    parts = [(greater, split, can_exceed, 1), (equal, split, can_exceed, -1), (equal, split - 1, can_fall_short, 1)]
    to, read, signs = np.concatenate(
        [np.stack([row, first + level, np.full_like(row, sign)])[:, kept] for row, level, kept, sign in parts], 1
    )
    sizes = math.prod(stack) * size_of_row, width * size
    block = Sparse(sizes, torch.from_numpy(to), torch.from_numpy(read), torch.from_numpy(signs).double())
    always = torch.zeros(block.shape[0], dtype=torch.float64)
    always[equal[~can_fall_short]] = 1
    factors = [Factor((0,), (2,), Identity(rows)), Factor((1, 2), (0, 1, 3, 4), block)]
    both = table.linear(make_map(table.shape, (*stack, *shape), factors, strides=[Stride(3, 1, 1)] * is_padded))
    both = both + always.reshape(*stack, 1, *shape[1:])
    above, equals = (_every_other(both, 0, start) for start in range(2))
    while above.shape[1] > 1:
        above_high, above_low = (_every_other(above, 1, start) for start in range(2))
        equals_high, equals_low = (_every_other(equals, 1, start) for start in range(2))
        above, equals = equals_high * above_low + above_high, equals_high * equals_low
    return above.reshape(shape).within(0, 1), places


def _every_other(x: Traced, axis: int, start: int) -> Traced:
    half = x.shape[axis] // 2
    return x.along({axis: ones_at((half, 2 * half), torch.arange(half), 2 * torch.arange(half) + start)})
