"""Compares an input with constants exactly: the client sends its digits, and the thresholds stay on the server.

Whether a digit exceeds a threshold's digit, and whether it reaches it, are single entries of what the client sent. Two
runs of digits then join as gt = gt_high + eq_high · gt_low, so d digits take log₂ d levels.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from xdsl.ir import Block, Operation, SSAValue

from ringloom.ckks.digits import RADICES, Digits
from ringloom.compile.tensor.cleanup import remove_dead_operations
from ringloom.compile.tensor.emitter import Emitter, Traced
from ringloom.compile.tensor.maps.blocks import Identity, Sparse
from ringloom.compile.tensor.maps.constructors import compact, make_map
from ringloom.compile.tensor.maps.linear_map import Factor, Stride
from ringloom.compile.tensor.signature import Argument
from ringloom.errors import PlanningError
from ringloom.ir import Builder, rewriting
from ringloom.ir.dialects.tensor import OneHotOp

# The slots of a ring that holds such a circuit, and the cost of its steps, in rotations.
_SLOTS = 8192
_UPLOAD = 8.0
_PRODUCT = 1.3
_LEVEL = 8.0
# The digits of an input of this many numbers take as long to send as the levels of an approximate comparison cost.
_CHEAPER_UP_TO = 2048
# Past this many, the digits take gigabytes.
_MOST_NUMBERS = 2**20
# Whole numbers within a range this narrow are compared exactly by a short polynomial.
_NARROW = 256
# Up to this many comparisons, each column's thresholds are padded to one length. Few diagonals then serve them all.
_PADDED_UP_TO = 2**15
_FLOAT32_WHOLE = 2**24


class Comparison(NamedTuple):
    """Whether the elements of an input at the row-major `places` exceed the `thresholds`, or if `negated`, do not.

    One with `bits` has to be exact, on the input rounded to a float of so many.
    """

    position: int
    places: Tensor
    thresholds: Tensor
    negated: bool = False
    bits: int = 0


class Doubt(NamedTuple):
    """The samples of the inputs, and the share of their range within which a polynomial leaves a comparison open."""

    samples: Sequence[Tensor]
    gap: float


def compare_exactly(
    block: Block,
    emitter: Emitter,
    arguments: Sequence[Argument],
    kept: Mapping[int, Digits | None],
    doubt: Doubt | None,
) -> None:
    """Sends in digits each input for which that is needed or pays. Those in `kept` have their encoding already."""
    by_input: dict[int, dict[SSAValue, Comparison]] = defaultdict(dict)
    for value, comparison in emitter.comparisons.items():
        if isinstance(value.owner, Operation) and value.owner.parent is not None and value.uses:
            by_input[comparison.position][value] = comparison
    looked_up = {use.operation.operands[0] for x in block.args for use in x.uses if isinstance(use.operation, OneHotOp)}
    for position, own in by_input.items():
        argument, x, needed = arguments[position], block.args[position], max(each.bits for each in own.values())
        if position in kept:
            if not (digits := kept[position]) or not digits.bits or needed not in (0, digits.bits):
                if needed:
                    raise PlanningError("The interface lacks the digits that this model compares. Build without it.")
                continue
        elif needed or (x not in looked_up and _pays(argument, position, [*own.values()], doubt)):
            digits = _best_digits(argument, [*own.values()], needed or _bits(argument))
        else:
            continue
        _rewrite(block, emitter, x, argument, own, digits, position in kept)
    for position, digits in kept.items():
        if digits and digits.bits and position not in by_input:
            _rewrite(block, emitter, block.args[position], arguments[position], {}, digits, True)


def _bits(argument: Argument) -> int:
    is_short = not argument.dtype.is_floating_point and max(-argument.low.min(), argument.high.max()) <= _FLOAT32_WHOLE
    return 32 if is_short or argument.dtype == torch.float32 else 64


def _pays(argument: Argument, position: int, comparisons: Sequence[Comparison], doubt: Doubt | None) -> bool:
    numbers, width = math.prod(argument.shape), (argument.high.max() - argument.low.min()).item()
    if not argument.dtype.is_floating_point and width <= _NARROW:
        return False
    if numbers <= _CHEAPER_UP_TO or numbers > _MOST_NUMBERS or doubt is None:
        return numbers <= _CHEAPER_UP_TO
    rows = doubt.samples[position].flatten(1)
    distances = ((row[each.places] - each.thresholds).abs() for each in comparisons for row in rows)
    # A polynomial decides a tie.
    return any(((distance < doubt.gap * width) & (distance > 1e-12 * width)).any() for distance in distances)


def _best_digits(argument: Argument, comparisons: Sequence[Comparison], bits: int) -> Digits:
    numbers, tests = math.prod(argument.shape), sum(each.places.numel() for each in comparisons)
    # In a small call, the client copies a number for several of its thresholds.
    copies = math.sqrt(tests / numbers) if numbers < tests <= _PADDED_UP_TO else 1

    def cost(digits: Digits) -> float:
        sent, products = (
            math.ceil(numbers * copies * digits.size / _SLOTS),
            math.ceil(tests / _SLOTS) * 1.5 * digits.places,
        )
        return _UPLOAD * sent + _PRODUCT * products + _LEVEL * math.log2(digits.places) + digits.size * _PRODUCT / 16

    return min((Digits(radix, bits=bits) for radix in RADICES), key=cost)


def _rewrite(
    block: Block,
    emitter: Emitter,
    x: SSAValue,
    argument: Argument,
    comparisons: Mapping[SSAValue, Comparison],
    digits: Digits,
    is_kept: bool,
) -> None:
    first = Builder.after(x)
    if isinstance(owner := next(iter(comparisons), x).owner, Operation):
        first.location = owner.location
    sizes = torch.maximum(-argument.low, argument.high).expand(argument.shape).reshape(-1, *argument.shape[-1:]).amax(0)
    units = digits.units or tuple(compact(2 ** sizes.clamp_min(1e-30).log2().ceil()).flatten().tolist())
    entries = Traced(Emitter(emitter.materials, first), x).in_digits(replace(digits, units=units))
    for value, comparison in comparisons.items():
        op = value.owner
        assert isinstance(op, Operation)
        result = _exceeds(Traced(Emitter.before(op, emitter.materials), entries.value), digits, comparison)
        rewriting.replace(op, [(1 - result if comparison.negated else result).value])
    remove_dead_operations(block)
    encoding = entries.value.owner
    assert isinstance(encoding, Operation)
    if others := [use for use in x.uses if use.operation is not encoding]:
        if is_kept and not digits.units:
            raise PlanningError("The interface has only the digits of an input that this model computes with.")
        entries = Traced(Emitter(emitter.materials, Builder.after(entries.value)), entries.value)
        number = entries.along({entries.ndim - 1: _entries((1, digits.size), [0], [digits.radix - 1])})
        number = number.reshape(argument.shape) * torch.tensor(units, dtype=torch.float64).squeeze()
        for use in others:
            use.operation.operands[use.index] = number.value
    elif not (is_kept and digits.units):
        del encoding.attributes["units"]


def _entries(shape: tuple[int, int], rows: object, columns: object) -> Sparse:
    down, across = torch.as_tensor(rows), torch.as_tensor(columns)
    return Sparse(shape, down, across, torch.ones(len(down), dtype=torch.float64))


def _exceeds(entries: Traced, digits: Digits, comparison: Comparison) -> Traced:
    """Rows that are all compared alike stay an axis of their own."""
    _, places, thresholds, *_ = comparison
    numbers, rows = math.prod(entries.shape[:-1]), entries.shape[0] if entries.ndim > 1 else 1
    if places.shape[:1] == (rows,):
        by_row = (
            places.reshape(rows, -1) - torch.arange(rows)[:, None] * (numbers // rows),
            thresholds.reshape(rows, -1),
        )
        rows = rows if all((each == each[0]).all() for each in by_row) else 1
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
    spread = _entries((len(columns), math.prod(result.shape[1:])), torch.arange(len(columns)), places_in_result[which])
    factors = [Factor((0,), (0,), Identity(rows)), Factor((1, 2), (1,), spread)]
    return result.linear(make_map(result.shape, (rows, len(columns)), factors)).reshape(places.shape)


def _distinct(table: Traced, digits: Digits, columns: np.ndarray, bounds: np.ndarray) -> tuple[Traced, np.ndarray]:
    """Compares sorted columns with their bounds. Gives a tensor of three axes, and each result's place in a row."""
    rows, width, size = table.shape
    ranks = np.arange(len(columns)) - np.searchsorted(columns, columns)
    longest = int(ranks.max()) + 1
    is_padded = rows * width * longest <= _PADDED_UP_TO or width * longest == len(columns)
    shape = (rows, width, longest) if is_padded else (rows, 1, len(columns))
    places, split = (
        columns * longest + ranks if is_padded else np.arange(len(columns)),
        digits.split(bounds).astype(int),
    )

    # Along two first axes stand whether a digit is greater and whether it is equal, and the digits from the highest.
    stack, size_of_row = (2, digits.places), math.prod(shape[1:])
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
    exceeds, equals = (_every_other(both, 0, start) for start in range(2))
    while exceeds.shape[1] > 1:
        (high, low), (is_tied, is_same) = ([_every_other(x, 1, start) for start in range(2)] for x in (exceeds, equals))
        exceeds, equals = is_tied * low + high, is_tied * is_same
    return exceeds.reshape(shape).within(0, 1), places


def _every_other(x: Traced, axis: int, start: int) -> Traced:
    half = x.shape[axis] // 2
    return x.along({axis: _entries((half, 2 * half), torch.arange(half), 2 * torch.arange(half) + start)})
