"""Compares numbers that come in digits, exactly: with constants, with each other, and with public values.

Whether a digit exceeds a threshold's digit, and whether it reaches it, are single entries of what the client sent.
Where the other digit is not known at build, its one-hot form picks those entries, for one product. Two runs of digits
then join as gt = gt_high + eq_high · gt_low, so d digits take log₂ d levels.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ringloom.ckks.digits import Digits, down_to_float32
from ringloom.compile.frontends.model.pieces import Pieces
from ringloom.compile.tensor.emitter import Traced
from ringloom.compile.tensor.maps.blocks import Identity, Ones, Sparse
from ringloom.compile.tensor.maps.constructors import make_map
from ringloom.compile.tensor.maps.linear_map import Factor, Stride

# Up to this many comparisons, each column's thresholds are padded to one length. Few diagonals then serve them all.
PADDED_UP_TO = 2**15


@dataclass(frozen=True, eq=False)
class Comparison:
    """Whether the elements of an input at the row-major `places` exceed the `thresholds`, or if `negated`, do not.

    With `bits`, 32 or 64, the comparison has to be exact on the input rounded to a float of that width. If it
    `is_whole`, both sides are whole numbers.
    """

    position: int
    places: Tensor
    thresholds: Tensor
    negated: bool = False
    bits: int = 0
    is_whole: bool = False

    @property
    def positions(self) -> set[int]:
        return {self.position}

    @property
    def count(self) -> int:
        return self.places.numel()

    def in_digits(self, entries: Mapping[int, Traced], digits: Digits) -> Traced:
        """From the `entries` that encode the digits of each input."""
        result = _exceeds_constants(entries[self.position], digits, self)
        return 1 - result if self.negated else result


@dataclass(frozen=True, eq=False)
class PairComparison:
    """Whether `first` exceeds `second`. Each is elements of encrypted inputs and constants, or a public value.

    `is_whole` and `bits` are those of a `Comparison`.
    """

    first: Pieces | Traced
    second: Pieces | Traced
    shape: tuple[int, ...]
    is_whole: bool
    bits: int

    @property
    def positions(self) -> set[int]:
        return {at for side in (self.first, self.second) if isinstance(side, Pieces) for at in side.places}

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def in_digits(self, entries: Mapping[int, Traced], digits: Digits) -> Traced:
        """From the `entries` that encode the digits of each input."""
        emitter, radix = next(iter(entries.values())).emitter, digits.radix

        def picked(side: Pieces | Traced, kinds: tuple[str, ...]) -> Traced | Tensor:
            """[kind, place, v, *shape]: whether each digit "exceeds" v, or "equals" it."""
            if isinstance(side, Traced):
                return _of_public(Traced(emitter, side.value), len(self.shape), digits, kinds)
            return _of_pieces(entries, side, self.shape, digits, kinds)

        products = picked(self.first, ("exceeds", "equals")) * picked(self.second, ("equals", "equals"))
        assert isinstance(products, Traced)
        both = products.within(0, 1).along({2: Ones(1, radix)}).reshape((2, digits.places, *self.shape))
        return _joined(both.within(0, 1)).reshape(self.shape).within(0, 1)


def _of_pieces(
    entries: Mapping[int, Traced], pieces: Pieces, shape: tuple[int, ...], digits: Digits, kinds: tuple[str, ...]
) -> Traced | Tensor:
    """A digit equals v if it exceeds v − 1 and not v. Every digit exceeds −1, and none its last value."""
    radix, spread = digits.radix, (1,) * len(shape)
    exceeds = torch.eye(radix, dtype=torch.float64) * (torch.arange(radix) < radix - 1)
    weights = {"exceeds": exceeds, "equals": exceeds.roll(1, 0) - exceeds}
    matrix = torch.cat([weights[kind] for kind in kinds])
    down, across = matrix.nonzero(as_tuple=True)
    block = Sparse((len(matrix), radix), down, across, matrix[down, across])
    full = (digits.places, radix, *shape)
    others = [Factor((axis,), (axis + 1,), Identity(size)) for axis, size in enumerate(full) if axis != 1]
    picking = make_map(full, (len(kinds), *full), [Factor((1,), (0, 2), block), *others])

    always = torch.tensor([[kind == "equals" and not v for v in range(radix)] for kind in kinds], dtype=torch.float64)
    fixed = always.view(len(kinds), 1, radix, *spread)
    if (is_constant := pieces.is_constant.expand(shape)).any():
        known = torch.from_numpy(digits.encode(pieces.constants.expand(shape).numpy())) * is_constant[..., None]
        fixed = fixed + picking.apply(known.movedim(-1, 0).reshape(full))
    within_number = torch.arange(digits.size).view(digits.places, radix, *spread)
    tables = [
        entries[at].gather((places * digits.size + within_number).where(places >= 0, -1).expand(full))
        for at, places in pieces.places.items()
    ]
    return (sum(tables[1:], tables[0]).linear(picking) + fixed).within(0, 1) if tables else fixed


def _of_public(x: Traced, rank: int, digits: Digits, kinds: tuple[str, ...]) -> Traced:
    """The server finds these digits in the clear, as `Digits.split` does, but in signed integers."""

    def call(target: str, *operands: Traced | Tensor | float, **options: str) -> Traced:
        shape = torch.broadcast_shapes(*(each.shape for each in operands if isinstance(each, Traced | Tensor)))
        return x.emitter.call(f"aten.{target}", shape, *operands, **options)

    radix, spread = digits.radix, (1,) * rank
    floats, integers = (torch.float32, torch.int32) if digits.bits == 32 else (torch.float64, torch.int64)
    # Adding zero makes −0 into 0.
    pattern = x.emitter.call("aten.view.dtype", x.shape, call("add.Scalar", x.to(floats), 0.0), integers)
    size = call("bitwise_and.Scalar", pattern, torch.iinfo(integers).max)
    ordinal = call("where.self", call("lt.Scalar", pattern, 0), call("bitwise_not.default", size), size)
    powers = torch.tensor([radix**place for place in reversed(range(digits.places))]).view(-1, 1, *spread)
    # The sign bit counts the other way round.
    sign = radix // 2 * (powers == powers.max())
    shifted = call("add.Tensor", call("div.Tensor_mode", ordinal, powers, rounding_mode="floor"), sign)
    digit, values = call("remainder.Scalar", shifted, radix), torch.arange(radix).view(-1, *spread)
    exceeds = torch.tensor([kind == "exceeds" for kind in kinds]).view(-1, 1, 1, *spread)
    return call("where.self", exceeds, call("gt.Tensor", digit, values), call("eq.Tensor", digit, values))


def ones_at(shape: tuple[int, int], rows: object, columns: object) -> Sparse:
    """A matrix with ones at these rows and columns."""
    down, across = torch.as_tensor(rows), torch.as_tensor(columns)
    return Sparse(shape, down, across, torch.ones(len(down), dtype=torch.float64))


def _exceeds_constants(entries: Traced, digits: Digits, comparison: Comparison) -> Traced:
    """1 where an element exceeds its threshold and else 0, from the `entries` that encode the input's digits.

    If all rows are compared alike, they stay an axis of their own, so that they can be shown to be independent.
    """
    places, thresholds = comparison.places, comparison.thresholds
    numbers = math.prod(entries.shape[:-1])
    rows = entries.shape[0] if entries.ndim > 1 and places.shape[:1] == entries.shape[:1] else 1
    within_row = places.reshape(rows, -1) - torch.arange(rows)[:, None] * (numbers // rows)
    if not all((each == each[0]).all() for each in (within_row, thresholds.reshape(rows, -1))):
        rows = 1
    columns, bounds = (each.reshape(rows, -1)[0].double().numpy() for each in (places, thresholds))
    if digits.bits == 32:
        bounds = down_to_float32(bounds)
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
    return _joined(both + always.reshape(*stack, 1, *shape[1:])).reshape(shape).within(0, 1), places


def _joined(both: Traced) -> Traced:
    """Whether a number is greater, from [2, digits, ...]: whether each digit is greater, and whether it is equal."""
    above, equals = (_every_other(both, 0, start) for start in range(2))
    while above.shape[1] > 1:
        above_high, above_low = (_every_other(above, 1, start) for start in range(2))
        equals_high, equals_low = (_every_other(equals, 1, start) for start in range(2))
        above, equals = equals_high * above_low + above_high, equals_high * equals_low
    return above


def _every_other(x: Traced, axis: int, start: int) -> Traced:
    half = x.shape[axis] // 2
    return x.along({axis: ones_at((half, 2 * half), torch.arange(half), 2 * torch.arange(half) + start)})
