"""A normalisation and its factor. It has no recipe, as a pass writes it out before packing."""

import math
from collections.abc import Sequence

from torch import Tensor

from ringloom.compile.ops.operation import Rows, TensorOperation
from ringloom.compile.tensor.interval import UNBOUNDED, Interval, between
from ringloom.compile.tensor.values import shape_of
from ringloom.ir import get_attribute


class Normalize(TensorOperation):
    def evaluate(self, x: Tensor) -> list[Tensor]:
        axes = [1 + axis for axis in get_attribute(self.op, "axes")]
        x = x - x.mean(axes, keepdim=True) if get_attribute(self.op, "centre") else x
        scale = (x.square().mean(axes, keepdim=True) + get_attribute(self.op, "epsilon")).rsqrt()
        return [x * scale, scale]

    def bounds(self, x: Interval) -> list[Interval]:
        shape = shape_of(self.op.operands[0])
        root = math.sqrt(math.prod(shape[axis] for axis in get_attribute(self.op, "axes")))
        return [between(-root, root), between(0, (get_attribute(self.op, "epsilon") or UNBOUNDED**-2) ** -0.5)]

    def rows(self, operands: Sequence[Rows], count: int) -> tuple[Rows, bool]:
        return Rows(operands[0].axis), operands[0].axis not in get_attribute(self.op, "axes")
