"""An `einsum` of two encrypted tensors. `packing/products.py` and `packing/sheared.py` have its algorithms."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ringloom.ckks.layout import Layout
from ringloom.compile.ops.linear import lower_map
from ringloom.compile.ops.operation import Rows, TensorOperation
from ringloom.compile.packing.products import by_broadcast, by_diagonals, sum_map
from ringloom.compile.packing.recipe import Part, Recipe
from ringloom.compile.packing.routes import Router
from ringloom.compile.packing.sheared import by_shearing
from ringloom.compile.tensor.contraction import Contraction, labelled_axes
from ringloom.compile.tensor.interval import Interval
from ringloom.compile.tensor.values import layout_of, shape_of
from ringloom.ir import get_attribute


class Contract(TensorOperation):
    @cached_property
    def _contraction(self) -> Contraction:
        return Contraction.of(self.op)

    def evaluate(self, x: Tensor, y: Tensor) -> Tensor:
        return self._contraction(x, y)

    def bounds(self, *operands: Interval) -> list[Interval]:
        """Nguyen's product of interval matrices, which is exact for a term unless both its intervals contain zero."""
        parts = []
        for (low, high), value in zip(operands, self.op.operands, strict=True):
            middle, radius = (low + high) / 2, (high - low) / 2
            lean = middle.sign() * torch.minimum(middle.abs(), radius)
            each = (middle, lean, middle.abs(), lean.abs(), middle.abs() + radius)
            parts.append(torch.stack([part.expand(shape_of(value)) for part in each]))
        products = self._contraction(*parts)
        middle, radius = products[0] + products[1], products[4] - products[2] - products[3]
        return [Interval(middle - radius, middle + radius)]

    def rows(self, operands: Sequence[Rows], count: int) -> tuple[Rows, bool]:
        """Rows stay apart along one axis of the result, if an operand without them does not change along it."""
        contraction = self._contraction
        having: set[str] = set()
        varying: set[str] = set()
        for value, rows, term in zip(self.op.operands, operands, (contraction.left, contraction.right), strict=True):
            for label, axis in labelled_axes(shape_of(value), term).items():
                if axis == rows.axis:
                    having.add(label)
                elif axis not in rows.uniform:
                    varying.add(label)
        axes = [labelled_axes(contraction.shape, contraction.output).get(label) for label in having]
        return Rows(next(iter(axes), None)), len(axes) < 2 and None not in axes and not having & varying

    def least_levels(self) -> int:
        return 2 if self._contraction.sheared else 1

    def lower(self, recipe: Recipe, router: Router, xs: list[Part], ys: list[Part]) -> list[Part]:
        contraction, layouts = self._contraction, list(map(layout_of, self.op.operands))
        if contraction.sheared:
            return by_shearing(contraction, [*layouts, recipe.layout], recipe, xs, ys)
        if contraction.skew:
            return by_diagonals(contraction, layouts, recipe, xs, ys)
        shape = contraction.lengths(contraction.output + contraction.summed)
        layout = Layout.parse(get_attribute(self.op, "products"), shape)
        products = by_broadcast(contraction, [*layouts, layout], recipe, xs, ys)
        return lower_map(self.op, recipe, router, products, sum_map(shape, contraction.shape), layout)
