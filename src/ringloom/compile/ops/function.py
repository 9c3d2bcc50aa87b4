"""A formula of one variable, element by element. It has no recipe, as polynomials replace it before packing."""

import math
from functools import cached_property

import torch
from torch import Tensor

from ringloom.compile.ops.operation import Elementwise
from ringloom.compile.tensor.emitter import formula_of
from ringloom.compile.tensor.formula import Formula
from ringloom.compile.tensor.interval import ANYTHING, Interval

# A formula that turns more often than this gets one pair of bounds for all its elements.
_TURNING_POINTS = 32


class Function(Elementwise):
    @cached_property
    def _formula(self) -> Formula:
        return formula_of(self.op)

    def evaluate(self, x: Tensor) -> Tensor:
        return self._formula(x)

    def bounds(self, x: Interval) -> list[Interval]:
        """A formula takes its extremes at the ends of an interval, or where it turns inside. NaN does not count."""
        formula = self._formula
        start, end = x.extent
        even = torch.linspace(start, end, 2049, dtype=torch.float64)
        graded = torch.linspace(math.asinh(start), math.asinh(end), 2049, dtype=torch.float64).sinh()
        grid = torch.cat([even, graded, even.new_zeros(1)]).clamp(start, end).unique()
        if any(
            kind == "pole" and operand.min() <= 0 <= operand.max() for kind, operand in formula.singular_operands(grid)
        ):
            return [ANYTHING]
        values = formula(grid)
        direction = values.diff().sign()
        moving = direction.nonzero().flatten()
        turns = moving[1:][direction[moving].diff() != 0]
        if len(turns) > _TURNING_POINTS or values.isnan().any():
            defined = values[~values.isnan()]
            return [Interval(defined.min(), defined.max()) if len(defined) else ANYTHING]
        ends = formula(x.low), formula(x.high)
        low, high = torch.minimum(*ends), torch.maximum(*ends)
        for index in turns.tolist():
            inside = (x.low <= grid[index]) & (grid[index] <= x.high)
            low, high = low.where(~inside, low.minimum(values[index])), high.where(~inside, high.maximum(values[index]))
        return [Interval(low, high)]
