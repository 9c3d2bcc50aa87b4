"""The product with a public `LinearMap`: a layer's weights, a sum, a broadcast or a rearrangement."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from xdsl.ir import Operation

from ringloom.ckks.layout import Layout
from ringloom.compile.ops.one_hot import Indices, apply_map, digits_of, table_of
from ringloom.compile.ops.operation import Rows, TensorOperation
from ringloom.compile.packing.recipe import PARTIAL, Part, Recipe
from ringloom.compile.packing.routes import Router
from ringloom.compile.tensor.emitter import material_of
from ringloom.compile.tensor.interval import Interval
from ringloom.compile.tensor.maps.blocks import Identity, Ones
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.compile.tensor.values import layout_of
from ringloom.ir import get_attribute
from ringloom.ir.dialects import logical, tensor


class Linear(TensorOperation):
    @cached_property
    def _map(self) -> LinearMap:
        return material_of(self.op, self.materials)

    def evaluate(self, x: Tensor | Indices) -> Tensor:
        if self.single and isinstance(x, Tensor) and any(block.weights.itemsize < 8 for block in self._map.weighted):
            return self._map.apply(x.float()).double()
        return apply_map(self._map, x)

    def bounds(self, x: Interval) -> list[Interval]:
        source = self.op.operands[0].owner
        is_one_hot = isinstance(source, tensor.OneHotOp | logical.OneHot) and not digits_of(source).bits
        if is_one_hot and (table := table_of(self._map)):
            # A look-up lies between the least and the greatest entry in each column.
            return [Interval(*(table.scaled() * self._map.gain).aminmax(dim=1))]
        middle = self._map.apply_broadcast((x.low + x.high) / 2)
        radius = self._map.map_values(torch.abs).apply_broadcast((x.high - x.low) / 2)
        return [Interval(middle - radius, middle + radius)]

    def rows(self, operands: Sequence[Rows], count: int) -> tuple[Rows, bool]:
        before, axis = operands[0], None
        uniform: set[int] = set()
        for inputs, outputs, block in self._map.factors:
            keeps = isinstance(block, Identity)
            if before.axis in inputs:
                if keeps and inputs[0] == before.axis and self._map.output_shape[outputs[0]] % count == 0:
                    axis = outputs[0]
            elif isinstance(block, Ones) or (keeps and before.uniform.issuperset(inputs)):
                uniform.update(outputs)
        return Rows(axis, frozenset(uniform)), before.axis is None or axis is not None

    def least_levels(self) -> int:
        return int(bool(self._map.weighted))

    def lower(self, recipe: Recipe, router: Router, xs: list[Part]) -> list[Part]:
        return lower_map(self.op, recipe, router, xs, self._map, layout_of(self.op.operands[0]))


def lower_map(
    op: Operation, recipe: Recipe, router: Router, xs: list[Part], linear: LinearMap, source: Layout
) -> list[Part]:
    """The steps of a map from `source` to the recipe's layout, by the route that the attributes of `op` choose."""
    route = router.route(linear, source, recipe.layout, get_attribute(op, "spread", True))
    recipe.energy = route.energy
    outputs = route.follow(xs, recipe, get_attribute(op, PARTIAL, 0))
    masks = route.reduction.overflows and not get_attribute(op, "overflow")
    scaled: dict[tuple[Part, bytes], Part] = {}
    for number, x in enumerate(outputs):
        factor = route.gain * (recipe.used(number) if masks else np.ones(1))
        if (factor != 1).any() and not x.is_zero:
            if (key := (x, factor.tobytes())) not in scaled:
                scaled[key] = recipe.multiply(x, factor)
            outputs[number] = scaled[key]
    return outputs
