"""Takes a softmax's scores apart into the scores themselves and a mask, however the function has put them together.

PyTorch masks by adding or filling in a very low number, which no polynomial can span. A circuit multiplies the
exponentials by zeros and ones instead.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.ir import SSAValue

from ringloom.compile.frontends.model.empty_rows import EmptyRow
from ringloom.compile.frontends.model.integers import whole_range
from ringloom.compile.frontends.model.pieces import mapped_from, numbered
from ringloom.compile.frontends.model.rules.comparing import is_zero
from ringloom.compile.frontends.model.rules.table import Value
from ringloom.compile.tensor.emitter import Emitter, Traced, constant_of
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.compile.tensor.values import MASKED
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects import torch as calls
from ringloom.ir.rewriting import producer
from ringloom.support.torch_private import pytree

# Before a softmax, no bias is this low. Masks of -1e4 are common too, and are told from a bias by having two values.
_CERTAINLY_MASKED = -1e8
# Adding a number whose rounding is this coarse erases a score, and adding one whose rounding is this fine keeps it.
_ERASING = 64.0
_KEEPING = 2e-3


class Low(NamedTuple):
    """A mask's very low number, and whether that `replaces` the scores or is added to them."""

    number: float
    replaces: bool = False


class Masked(NamedTuple):
    """The finite part of a value, and 1 where that counts or 0 where it is masked. `kept` is None for no mask."""

    scores: Value
    kept: Value = None
    lows: tuple[Low, ...] = ()

    def empty_row(self, dtype: torch.dtype) -> EmptyRow:
        """What a softmax in this dtype makes of a row that keeps nothing."""
        (number, replaces), *others = self.lows
        if all(low.number == -math.inf for low in self.lows):
            return EmptyRow.ZERO
        if others and not (replaces and len(set(self.lows)) == 1):
            return EmptyRow.UNKNOWN
        rounding = -number * torch.finfo(dtype).eps
        if replaces or rounding >= _ERASING:
            return EmptyRow.EVEN
        return EmptyRow.UNMASKED if rounding <= _KEEPING else EmptyRow.UNKNOWN


def is_masking(value: object) -> bool:
    """Whether it is one number, of the kind that a mask fills in."""
    if isinstance(value, Tensor) and value.numel() and bool((value == value.flatten()[0]).all()):
        value = value.flatten()[0].item()
    return isinstance(value, int | float) and (value == MASKED or value <= _CERTAINLY_MASKED)


def without_mask(x: Value) -> Masked:
    if not isinstance(x, Traced):
        return _of_constant(torch.as_tensor(x, dtype=torch.float64))
    if (filled := x.emitter.filled.get(x.value)) is not None:
        inner, mask, lows = without_mask(filled[0])
        return Masked(inner, _both(mask, filled[1]), (*lows, Low(_least(filled[2]), replaces=True)))
    if not x.encrypted:
        if not (lows := tuple(_lows_in(x.value, x.emitter))):
            return Masked(x)
        mask = x.emitter.call("torch.gt", x.shape, x, MASKED).double()
        return Masked(x.emitter.call("torch.clamp", x.shape, x.double(), MASKED) * mask, mask, lows)
    if (mapped := mapped_from(x)) is not None:
        return _of_rearranged(x, *mapped)
    if not isinstance(op := x.value.owner, semantic.Add | semantic.Multiply):
        return Masked(x)
    first, second = map(x.emitter.wrap, op.operands)
    if isinstance(op, semantic.Multiply):
        if isinstance(first, Traced) and isinstance(second, Tensor) and (product := _of_product(first, second)):
            return product
        if not (isinstance(second, Tensor) and (second > 0).all()) or (found := without_mask(first)).kept is None:
            return Masked(x)
        factors = {second.min().item(), second.max().item()}
        lows = tuple(low._replace(number=low.number * factor) for low in found.lows for factor in factors)
        return Masked(found.scores * second, found.kept, lows)
    left, right = map(without_mask, (first, second))
    lows = tuple(Low(low.number) for low in left.lows + right.lows)
    return Masked(left.scores + right.scores, _both(left.kept, right.kept), lows) if lows else Masked(x)


def _of_product(x: Traced, factor: Tensor) -> Masked | None:
    """A count of masks times a very low number, as in (1 − m) · −10⁹, or its negative times a very high one."""
    if not is_masking(-factor.abs()) or (ends := whole_range(x)) is None:
        return None
    sign = 1 if factor.item() < 0 else -1
    least, most = sorted(sign * end for end in ends)
    if least < 0 or most < 1:
        return None
    lows = tuple(Low(-abs(factor.item()) * count) for count in {1, most})
    return Masked(torch.zeros(()), 1 - x * sign if (least, most) == (0, 1) else is_zero(x), lows)


def _least(numbers: Value) -> float:
    return float(numbers.double().min() if isinstance(numbers, Tensor) else numbers)


def _both(first: Value, second: Value) -> Value:
    return second if first is None else first if second is None else first * second


def _of_constant(constant: Tensor) -> Masked:
    low = constant <= (MASKED if constant.max() == 0 and len(constant.unique()) == 2 else _CERTAINLY_MASKED)
    if low.all() or not low.any():
        return Masked(constant)
    lows = {end.item() for end in constant[low].aminmax()}
    return Masked(constant.where(~low, 0), (~low).double(), tuple(map(Low, lows)))


def _of_rearranged(x: Traced, source: Traced, linear: LinearMap) -> Masked:
    if not (linear.is_gather and linear.gain == 1) or (found := without_mask(source)).kept is None:
        return Masked(x)
    places = linear.apply(numbered(source).double() + 1).long() - 1

    def moved(value: Value) -> Value:
        value = value.expand(source.shape)
        if isinstance(value, Tensor):
            return linear.apply(value.double())
        return value.linear(linear) if value.encrypted else value.gather(places)

    return Masked(moved(found.scores), moved(found.kept) + (places < 0), found.lows)


def _lows_in(value: SSAValue, emitter: Emitter) -> Iterator[Low]:
    """The very low numbers that enter a public value."""
    seen, waiting = {value}, [value]
    while waiting:
        if (op := producer(current := waiting.pop())) is None:
            continue
        numbers = [constant_of(current, emitter.materials)]
        numbers += pytree.tree_leaves(calls.call_arguments(op, op.operands)) if isinstance(op, calls.Call) else []
        for number in (_least(x) if isinstance(x, Tensor) and x.numel() else x for x in numbers):
            if is_masking(number):
                yield Low(-math.inf if current in emitter.infinite else number)
        waiting += set(op.operands) - seen
        seen.update(op.operands)
