"""Asks each operation of a packed program for its recipe."""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation, SSAValue

from ringloom.compile.ops.table import meaning_of, tensor_operation
from ringloom.compile.packing.recipe import PARTIAL, RIPPLE, Part, Public, Recipe, Spread
from ringloom.compile.packing.routes import Router
from ringloom.compile.packing.steps import Keys
from ringloom.compile.tensor.emitter import Materials, constant_of
from ringloom.compile.tensor.values import layout_of
from ringloom.ir import Program, get_attribute
from ringloom.ir.dialects import semantic
from ringloom.ir.locations import describe
from ringloom.ir.types import is_encrypted
from ringloom.support.errors import PlanningError

MASK = "mask"
"""Marks a product that has to clear the unused slots of its operand, even if its factor is one number."""


class Recipes(dict[Operation, Recipe]):
    """The recipes of a packed program, for a ring of which `keys` has the slots. Others are made on demand."""

    def __init__(self, program: Program | None, materials: Materials, keys: Keys) -> None:
        self.materials, self.router = materials, Router(keys)
        for op in filter(has_recipe, program.walk() if program else ()):
            self.levels(op)

    def levels(self, op: Operation) -> int:
        return self[op].levels if has_recipe(op) else 0

    def __missing__(self, op: Operation) -> Recipe:
        operation = tensor_operation(op, self.materials)
        if len(op.results) != 1:
            raise operation.lacks_recipe()
        recipe = self[op] = Recipe(layout_of(op.results[0]))
        operands = [self._parts(x, recipe) if is_encrypted(x) else self._public(x, op, recipe) for x in op.operands]
        recipe.outputs = list(operation.lower(recipe, self.router, *operands))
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
        is_factor = meaning_of(op) is semantic.Multiply and not get_attribute(op, MASK)
        if constant is not None and (ripple := get_attribute(op, RIPPLE)):
            bits = get_attribute(op, PARTIAL)
            numbers = np.arange(max(recipe.layout.period, 1 << bits.bit_length()))
            rank = np.unique(numbers & bits, return_inverse=True)[1]
            slots = float(constant) - ripple * rank / rank.max()
            return [slots if is_factor else slots * np.resize(recipe.used(at), len(slots)) for at in range(count)]
        if constant is not None and constant.numel() == 1 and (is_factor or recipe.layout.is_full):
            return [float(constant)] * count
        return [Spread(value, number) for number in range(count)]


def has_recipe(op: Operation) -> bool:
    """Whether it computes on packed tensors, as loops, branches and their ends do not."""
    return not op.regions and any(map(is_encrypted, op.results))
