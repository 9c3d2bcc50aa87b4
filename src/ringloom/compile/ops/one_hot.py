"""The one-hot tensor of an input. A large one is never written out in the clear, as only look-ups follow it."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.ir import Operation

from ringloom.ckks.digits import Digits
from ringloom.compile.ops.operation import Rows, TensorOperation
from ringloom.compile.packing.recipe import Part, Recipe
from ringloom.compile.packing.routes import Router
from ringloom.compile.tensor.emitter import material_of
from ringloom.compile.tensor.interval import Interval, between
from ringloom.compile.tensor.maps.blocks import Dense, Identity
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.compile.tensor.values import layout_of, shape_of
from ringloom.ir import get_attribute
from ringloom.ir.dialects import logical, tensor
from ringloom.ir.rewriting import users

LONG_ONE_HOT = 256
"""A one-hot axis of up to this length is written out."""


class Indices(NamedTuple):
    """Stands for a one-hot tensor whose every entry has noise of this `deviation`. An index outside it is −1."""

    numbers: Tensor
    deviation: float = 0.0


class OneHot(TensorOperation):
    @cached_property
    def _digits(self) -> Digits:
        return digits_of(self.op)

    @cached_property
    def _is_only_looked_up(self) -> bool:
        """Whether the result is a long one-hot tensor that `Indices` can stand for."""
        return self._digits.radix > LONG_ONE_HOT and all(
            isinstance(user, tensor.LinearOp | logical.Linear) and table_of(material_of(user, self.materials))
            for user in users(self.op.results[0])
        )

    def evaluate(self, x: Tensor) -> Tensor | Indices:
        if not self._is_only_looked_up:
            return torch.from_numpy(self._digits.encode(x.detach().numpy())).to(x.dtype)
        numbers = x.detach().round().long() - self._digits.low
        return Indices(numbers.where((numbers >= 0) & (numbers < self._digits.radix), -1))

    def bounds(self, x: Interval) -> list[Interval]:
        if not self._digits.units:
            return [between(0, 1)]
        ends = [torch.full(shape_of(self.op.results[0]), end, dtype=torch.float64) for end in (0, 1)]
        for end, bound in zip(ends, x, strict=True):
            end[..., self._digits.radix - 1] = bound / torch.tensor(self._digits.units).squeeze()
        return [Interval(*ends)]

    def rows(self, operands: Sequence[Rows], count: int) -> tuple[Rows, bool]:
        return Rows(operands[0].axis), True

    def lower(self, recipe: Recipe, router: Router, xs: list[Part]) -> list[Part]:
        """The products of the few ciphertexts that the client sends in place of many."""
        digits = layout_of(self.op.operands[0]).digits
        if digits is None or not digits.factors:
            return list(xs)

        def products(groups: Sequence[Sequence[Part]], count: int | None = None) -> list[Part]:
            if len(groups) == 1:
                return list(groups[0])
            high, low = products(groups[: len(groups) // 2]), products(groups[len(groups) // 2 :])
            return [recipe.multiply(*pair) for pair in [(a, b) for a in high for b in low][:count]]

        rest, outputs = iter(xs), []
        for _ in range(len(xs) // sum(digits.factors)):
            outputs += products(
                [[next(rest) for _ in range(radix)] for radix in digits.factors], recipe.layout.grid[-1]
            )
        return outputs


def digits_of(op: Operation) -> Digits:
    return Digits(
        get_attribute(op, "radix"),
        get_attribute(op, "low", 0),
        (),
        get_attribute(op, "bits", 0),
        get_attribute(op, "units", ()),
    )


def table_of(linear: LinearMap) -> Dense | None:
    """The block of a map that multiplies the last axis by a matrix, and leaves all else as it is."""
    if not linear.factors:
        return None
    *others, (inputs, outputs, block) = sorted(linear.factors, key=lambda factor: factor.inputs)
    last = (len(linear.input_shape) - 1,)
    in_place = all(isinstance(each.block, Identity) and each.inputs == each.outputs for each in others)
    same_rank = linear.input_shape[:-1] == linear.output_shape[:-1]
    return block if isinstance(block, Dense) and in_place and same_rank and inputs == last >= outputs else None


def apply_map(linear: LinearMap, x: Tensor | Indices) -> Tensor:
    if isinstance(x, Tensor):
        return linear.apply(x)
    table, numbers = table_of(linear), x.numbers
    assert table is not None
    weights = (numbers >= 0).double() * (1.0 if table.column_scale is None else table.column_scale[numbers])
    rows = table.matrix.T[numbers].double() * (linear.gain * weights)[..., None]
    return rows if table.row_scale is None else rows * table.row_scale
