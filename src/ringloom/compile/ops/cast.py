"""The operations that compute nothing from their operand: a cast, and zeros under its key."""

from torch import Tensor

from ringloom.compile.ops.operation import Elementwise, TensorOperation
from ringloom.compile.packing.recipe import Part, Recipe
from ringloom.compile.packing.routes import Router
from ringloom.compile.tensor.interval import Interval
from ringloom.compile.tensor.values import shape_of


class Cast(Elementwise):
    def evaluate(self, x: Tensor) -> Tensor:
        return x

    def bounds(self, x: Interval) -> list[Interval]:
        return [x]

    def lower(self, recipe: Recipe, router: Router, xs: list[Part]) -> list[Part]:
        return xs


class Zeros(TensorOperation):
    def evaluate(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), *shape_of(self.op.results[0]))

    def lower(self, recipe: Recipe, router: Router, xs: list[Part]) -> list[Part]:
        return [recipe.zero(xs[0])] * recipe.layout.count
