"""Sums, differences, products and negation, element by element. A public operand broadcasts."""

import operator
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from ringloom.compile.ops.operation import Elementwise, aligned
from ringloom.compile.packing.recipe import Part, Public, Recipe
from ringloom.compile.packing.routes import Router
from ringloom.compile.tensor.interval import Interval
from ringloom.compile.tensor.values import shape_of
from ringloom.ir.types import is_encrypted


class _Binary(Elementwise):
    function: ClassVar[Callable[[Tensor, Tensor], Tensor]]

    @cached_property
    def _rank(self) -> int:
        return len(shape_of(self.op.results[0]))

    def evaluate(self, x: Tensor, y: Tensor) -> Tensor:
        return type(self).function(aligned(x, self._rank), aligned(y, self._rank))


class Add(_Binary):
    function = operator.add

    def bounds(self, x: Interval, y: Interval) -> list[Interval]:
        return [Interval(x.low + y.low, x.high + y.high)]

    def lower(self, recipe: Recipe, router: Router, xs: list[Part], ys: list[Part | Public]) -> list[Part]:
        return list(map(recipe.add, xs, ys))


class Subtract(_Binary):
    function = operator.sub

    def bounds(self, x: Interval, y: Interval) -> list[Interval]:
        return [Interval(x.low - y.high, x.high - y.low)]

    def lower(self, recipe: Recipe, router: Router, xs: list[Part], ys: list[Part | Public]) -> list[Part]:
        return list(map(recipe.subtract, xs, ys))


class Multiply(_Binary):
    function = operator.mul

    def bounds(self, x: Interval, y: Interval) -> list[Interval]:
        if self.op.operands[0] is self.op.operands[1]:
            return [Interval(torch.maximum(x.low, -x.high).clamp_min(0) ** 2, x.peaks**2)]
        corners = torch.stack(torch.broadcast_tensors(*(a * b for a in x for b in y)))
        return [Interval(corners.amin(0), corners.amax(0))]

    def least_levels(self) -> int:
        return int(all(map(is_encrypted, self.op.operands)))

    def lower(self, recipe: Recipe, router: Router, xs: list[Part], ys: list[Part | Public]) -> list[Part]:
        return list(map(recipe.multiply, xs, ys))


class Negate(Elementwise):
    def evaluate(self, x: Tensor) -> Tensor:
        return -x

    def bounds(self, x: Interval) -> list[Interval]:
        return [Interval(-x.high, -x.low)]

    def lower(self, recipe: Recipe, router: Router, xs: list[Part]) -> list[Part]:
        return list(map(recipe.negate, xs))
