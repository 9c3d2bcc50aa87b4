"""The recipe of each operation on packed tensors. An operation from outside brings its own `lower`."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial.chebyshev import chebder, chebroots, chebval
from xdsl.ir import Operation, SSAValue

from ringloom.ckks.layout import Floats, Layout
from ringloom.compile.ops.polynomial import coefficients_of
from ringloom.compile.ops.table import PACKED_FORMS
from ringloom.compile.packing.digits import multiply_digits
from ringloom.compile.packing.products import by_broadcast, by_diagonals, sum_map
from ringloom.compile.packing.recipe import Part, Public, Recipe, Spread
from ringloom.compile.packing.routes import Router
from ringloom.compile.packing.steps import Keys
from ringloom.compile.packing.vectors import follow_route
from ringloom.compile.tensor.contraction import Contraction
from ringloom.compile.tensor.emitter import Materials, constant_of, material_of
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.compile.tensor.values import layout_of
from ringloom.ir import Program, get_attribute
from ringloom.ir.catalog import spec_of
from ringloom.ir.dialects import core, logical
from ringloom.ir.locations import describe
from ringloom.ir.types import is_encrypted
from ringloom.support.errors import PlanningError

MASK = "mask"
"""Marks a product that has to clear the unused slots of its operand, even if its factor is one number."""
# A polynomial that is nearer to zero than this in an unused slot needs no correction there.
_NEGLIGIBLE = 2.0**-45


class Recipes(dict[Operation, Recipe]):
    """The recipes of a packed program, for a ring of which `keys` has the slots."""

    def __init__(self, program: Program, materials: Materials, keys: Keys) -> None:
        self.materials, self._router = materials, Router(keys)
        for op in filter(has_recipe, program.walk()):
            self.levels(op)

    def levels(self, op: Operation) -> int:
        return self[op].levels if has_recipe(op) else 0

    @property
    def _lowerings(self) -> dict[type, Callable[..., Sequence[Part]]]:
        return {
            logical.Add: lambda op, recipe, xs, ys: list(map(recipe.add, xs, ys)),
            logical.Subtract: lambda op, recipe, xs, ys: list(map(recipe.subtract, xs, ys)),
            logical.Multiply: lambda op, recipe, xs, ys: list(map(recipe.multiply, xs, ys)),
            logical.Negate: lambda op, recipe, xs: list(map(recipe.negate, xs)),
            logical.Polynomial: self._polynomial,
            logical.Linear: self._linear,
            logical.Contract: self._contract,
            logical.OneHot: multiply_digits,
            logical.Zeros: lambda op, recipe, xs: [recipe.zero(xs[0])] * recipe.layout.count,
            logical.Bootstrap: lambda op, recipe, xs: xs,
            core.Cast: lambda op, recipe, xs: xs,
        }

    def __missing__(self, op: Operation) -> Recipe:
        spec = spec_of(op)
        lower = self._lowerings.get(PACKED_FORMS.get(type(op), type(op))) or (spec.lower if spec else None)
        if lower is None or len(op.results) != 1:
            raise PlanningError(
                f"Levels cannot be planned for {describe(op)}. An operation of your own needs one result, and "
                "define_operation(..., lower=)."
            )
        recipe = self[op] = Recipe(layout_of(op.results[0]))
        operands = [self._parts(x, recipe) if is_encrypted(x) else self._public(x, op, recipe) for x in op.operands]
        recipe.outputs = list(lower(op, recipe, *operands))
        if len(recipe.outputs) != recipe.layout.count or not all(isinstance(part, Part) for part in recipe.outputs):
            raise PlanningError(f"The lowering of {describe(op)} has to give {recipe.layout.count} ciphertexts.")
        return recipe

    def _parts(self, value: SSAValue, recipe: Recipe) -> list[Part]:
        before = self.get(value.owner) if isinstance(value.owner, Operation) else None
        zeros = [part.is_zero for part in before.outputs] if before else [False] * layout_of(value).count
        recipe.inputs.append([Part(0, is_zero) for is_zero in zeros])
        return recipe.inputs[-1]

    def _public(self, value: SSAValue, op: Operation, recipe: Recipe) -> Sequence[Public]:
        constant, count = constant_of(value, self.materials), recipe.layout.count
        is_factor = PACKED_FORMS.get(type(op), type(op)) is logical.Multiply and not get_attribute(op, MASK)
        if constant is not None and constant.numel() == 1 and (is_factor or recipe.layout.is_full):
            return [float(constant)] * count
        return [Spread(value, number) for number in range(count)]

    def _polynomial(self, op: Operation, recipe: Recipe, xs: Sequence[Part]) -> list[Part]:
        coefficients = coefficients_of(op, self.materials).numpy()

        def with_unused(parts: Sequence[Part], value: float) -> list[Part]:
            if abs(value) <= _NEGLIGIBLE or recipe.layout.is_full:
                return list(parts)
            unused = (1 - recipe.used(number) for number in range(len(parts)))
            return [recipe.add(x, value * slots) if slots.any() else x for x, slots in zip(parts, unused, strict=True)]

        # Zero is where a step is steepest, so its unused slots would blow their noise up. They rest where it is flat.
        recipe.rest = _flat_point(coefficients) if get_attribute(op, "margin") else 0.0
        ys = [recipe.polynomial(x, coefficients) for x in with_unused(xs, recipe.rest)]
        return with_unused(ys, -chebval(recipe.rest, coefficients))

    def _contract(self, op: Operation, recipe: Recipe, xs: Sequence[Part], ys: Sequence[Part]) -> list[Part]:
        contraction, layouts = Contraction.of(op), list(map(layout_of, op.operands))
        if contraction.skew:
            return by_diagonals(contraction, layouts, recipe, xs, ys)
        layout = Layout.parse(
            get_attribute(op, "products"), contraction.lengths(contraction.output + contraction.summed)
        )
        products = by_broadcast(contraction, [*layouts, layout], recipe, xs, ys)
        return self._map(op, recipe, products, sum_map(layout.shape, contraction.shape), layout)

    def _linear(self, op: Operation, recipe: Recipe, xs: Sequence[Part]) -> list[Part]:
        return self._map(op, recipe, xs, material_of(op, self.materials), layout_of(op.operands[0]))

    def _map(self, op: Operation, recipe: Recipe, xs: Sequence[Part], linear: LinearMap, source: Layout) -> list[Part]:
        route = self._router.route(linear, source, recipe.layout, get_attribute(op, "spread", True))
        recipe.energy = route.reduction.core.energy / 2 ** len(route.reduction.folds)
        outputs = follow_route(route, xs, recipe)
        masks = route.reduction.overflows and not get_attribute(op, "overflow")
        scaled: dict[tuple[Part, bytes], Part] = {}
        for number, x in enumerate(outputs):
            factor = route.gain * (recipe.used(number) if masks else np.ones(1))
            if (factor != 1).any() and not x.is_zero:
                if (key := (x, factor.tobytes())) not in scaled:
                    scaled[key] = recipe.multiply(x, factor)
                outputs[number] = scaled[key]
        return outputs


def _flat_point(coefficients: Floats) -> float:
    """The least positive x at which a stage of a step turns."""
    roots = chebroots(chebder(coefficients))
    return min((root.real for root in roots if abs(root.imag) < 1e-9 and 0 < root.real < 1), default=0.0)


def has_recipe(op: Operation) -> bool:
    """Whether it computes on packed tensors, as loops, branches and their ends do not."""
    return not op.regions and any(map(is_encrypted, op.results))
