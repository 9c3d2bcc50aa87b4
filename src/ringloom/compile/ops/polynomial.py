"""A Chebyshev series, element by element, of an operand that has been scaled to lie in [−1, 1]."""

from collections.abc import Sequence
from functools import cached_property

import torch
from numpy.polynomial.chebyshev import chebder, chebroots, chebval
from torch import Tensor
from xdsl.ir import Operation

from ringloom.ckks.layout import Floats
from ringloom.ckks.state import polynomial_levels
from ringloom.compile.ops.arcsine import composed
from ringloom.compile.ops.bootstrap import planned_variant
from ringloom.compile.ops.operation import Elementwise
from ringloom.compile.packing.recipe import Part, Recipe
from ringloom.compile.packing.routes import Router
from ringloom.compile.tensor.chebyshev import Series
from ringloom.compile.tensor.emitter import Materials, material_of
from ringloom.compile.tensor.interval import Interval
from ringloom.ir import get_attribute

# A polynomial that is nearer to zero than this in an unused slot needs no correction there.
_NEGLIGIBLE = 2.0**-45


class Polynomial(Elementwise):
    @cached_property
    def _series(self) -> Series:
        """After a bootstrap that leaves its correction to it, that of the bootstrap's sine."""
        coefficients, variant = coefficients_of(self.op, self.materials), planned_variant(self.op.operands[0].owner)
        if variant is not None and variant.correction == "later":
            coefficients = composed(tuple(coefficients.tolist()), variant.angle)
        return Series(coefficients)

    def evaluate(self, x: Tensor) -> Tensor:
        # A step function is flat wherever it is defined; its margins say how much noise it bears.
        return self._series(x.detach() if "margin" in self.op.attributes else x)

    @cached_property
    def _range(self) -> Interval:
        grid = torch.linspace(0, torch.pi, 8193).double().cos()
        # A series of its own, so that its table is not kept.
        return Interval(*Series(self._series.coefficients).values(grid).aminmax())

    def bounds(self, x: Interval) -> list[Interval]:
        return [self._range]

    def least_levels(self) -> int:
        return polynomial_levels(len(self._series.coefficients) - 1)

    def lower(self, recipe: Recipe, router: Router, xs: list[Part]) -> list[Part]:
        coefficients = self._series.coefficients.numpy()

        def with_unused(parts: Sequence[Part], value: float) -> list[Part]:
            if abs(value) <= _NEGLIGIBLE or recipe.layout.is_full:
                return list(parts)
            unused = (1 - recipe.used(number) for number in range(len(parts)))
            return [recipe.add(x, value * slots) if slots.any() else x for x, slots in zip(parts, unused, strict=True)]

        # Zero is where a step is steepest, so its unused slots would blow their noise up. They rest where it is flat.
        recipe.rest = _flat_point(coefficients) if get_attribute(self.op, "margin") else 0.0
        ys = [recipe.polynomial(x, coefficients) for x in with_unused(xs, recipe.rest)]
        return with_unused(ys, -chebval(recipe.rest, coefficients))


def coefficients_of(op: Operation, materials: Materials) -> Tensor:
    """The Chebyshev coefficients of a polynomial operation, packed or not."""
    listed = get_attribute(op, "coefficients")
    return material_of(op, materials) if listed is None else torch.tensor(listed, dtype=torch.float64)


def _flat_point(coefficients: Floats) -> float:
    """The least positive x at which a stage of a step turns."""
    roots = chebroots(chebder(coefficients))
    return min((root.real for root in roots if abs(root.imag) < 1e-9 and 0 < root.real < 1), default=0.0)
