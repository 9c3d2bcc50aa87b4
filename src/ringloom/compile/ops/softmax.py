"""A masked softmax and the logarithm of its denominator. It has no recipe, as a pass writes it out before packing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ringloom.compile.ops.operation import Elementwise, Rows, aligned
from ringloom.compile.tensor.interval import Interval, between
from ringloom.compile.tensor.values import shape_of
from ringloom.ir import get_attribute


class Softmax(Elementwise):
    def evaluate(self, x: Tensor, mask: Tensor) -> list[Tensor]:
        axis = 1 + get_attribute(self.op, "axis")
        scores = x.where(aligned(mask, x.dim() - 1) > 0.5, -torch.inf)
        return [scores.softmax(axis), scores.logsumexp(axis, keepdim=True)]

    def bounds(self, x: Interval, mask: Interval) -> list[Interval]:
        axis, shape = get_attribute(self.op, "axis"), shape_of(self.op.operands[0])
        logs = x.low.expand(shape).amin(axis, keepdim=True), x.high.expand(shape).logsumexp(axis, keepdim=True)
        return [between(0, 1), Interval(*logs)]

    def rows(self, operands: Sequence[Rows], count: int) -> tuple[Rows, bool]:
        (axis, _), agree = super().rows(operands, count)
        return Rows(axis), agree and axis != get_attribute(self.op, "axis")
