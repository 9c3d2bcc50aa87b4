"""`TensorOperation`: all that the compiler asks of an operation on whole tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from xdsl.ir import Operation, SSAValue

from ringloom.compile.packing.recipe import Part, Recipe
from ringloom.compile.packing.routes import Router
from ringloom.compile.tensor.emitter import Materials
from ringloom.compile.tensor.interval import ANYTHING, Interval
from ringloom.compile.tensor.values import shape_of
from ringloom.ir.catalog import spec_of
from ringloom.ir.locations import describe
from ringloom.ir.operations import Op
from ringloom.support.errors import PlanningError


class Rows(NamedTuple):
    """Equal stretches of `axis` belong to the rows in turn. Along the `uniform` axes, the value does not change."""

    axis: int | None = None
    uniform: frozenset[int] = frozenset()


@dataclass(eq=False)
class TensorOperation:
    """One operation of a program, packed or not. As it stands, this reads what `define_operation` was given.

    With `single`, products with weights of float32 are rounded as the model's own are, and run much faster.
    """

    op: Operation
    materials: Materials
    single: bool = False

    def evaluate(self, *operands: Any, **_: Any) -> Any:
        """The result in the clear, or a list of several. Tensors have a leading axis of samples. Gradients flow."""
        if (spec := spec_of(self.op)) is None or spec.evaluate is None:
            raise PlanningError(
                f"{describe(self.op)} has no meaning on whole tensors. An operation of your own gets one from "
                "define_operation(..., evaluate=, lower=)."
            )
        return spec.evaluate(self.op, *operands)

    def bounds(self, *operands: Any, **_: Any) -> list[Interval]:
        """Bounds on each result that follow from an `Interval` for each operand."""
        return [ANYTHING] * len(self.op.results)

    def is_elementwise(self) -> bool:
        return isinstance(self.op, Op) and self.op.spec.elementwise

    def rows(self, operands: Sequence[Rows], count: int) -> tuple[Rows, bool]:
        """Where the `count` rows lie in the results, and whether it keeps them apart and treats all alike."""
        if self.is_elementwise():
            return meeting_rows(self.op.operands, operands, len(shape_of(self.op.results[0])))
        return Rows(), all(each.axis is None for each in operands)

    def least_levels(self) -> int:
        """The levels that it takes in any layouts."""
        return 0

    def lower(self, recipe: Recipe, router: Router, *operands: Any, **_: Any) -> Sequence[Part]:
        """Writes its steps into `recipe`. It takes the ciphertexts of each operand, and gives those of the result."""
        if (spec := spec_of(self.op)) is None or spec.lower is None:
            raise self.lacks_recipe()
        return spec.lower(self.op, recipe, *operands)

    def lacks_recipe(self) -> PlanningError:
        return PlanningError(
            f"Levels cannot be planned for {describe(self.op)}. An operation of your own needs one result, and "
            "define_operation(..., lower=)."
        )


class Elementwise(TensorOperation):
    def is_elementwise(self) -> bool:
        return True


def aligned(value: Tensor, rank: int) -> Tensor:
    """A value with a leading axis of samples, ready to broadcast against tensors of `rank` more axes."""
    missing = rank + 1 - value.dim()
    return value.reshape(len(value), *[1] * missing, *value.shape[1:]) if missing else value


def meeting_rows(values: Sequence[SSAValue], rows: Sequence[Rows], rank: int) -> tuple[Rows, bool]:
    """The rows of values that meet element by element, broadcast to `rank` axes, and whether they agree."""
    broadcast = []
    for shape, (axis, uniform) in zip(map(shape_of, values), rows, strict=True):
        extra = rank - len(shape)
        own = (extra + other for other, size in enumerate(shape) if size == 1 or other in uniform)
        broadcast.append(Rows(None if axis is None else axis + extra, frozenset([*range(extra), *own])))
    axis = next((each.axis for each in broadcast if each.axis is not None), None)
    agree = all(each.axis == axis or (each.axis is None and axis in each.uniform) for each in broadcast)
    return Rows(axis, frozenset.intersection(*(each.uniform for each in broadcast))), agree
