"""A bootstrap of a packed tensor."""

from functools import cached_property

import torch
from torch import Tensor

from ringloom.ckks.bootstrap.variant import Variant
from ringloom.compile.ops.cast import Cast
from ringloom.ir import get_attribute
from ringloom.ir.dialects import ckks, logical


class Bootstrap(Cast):
    """It gives its operand again, and once its site is planned, what the variant makes of that but for noise.

    Its recipe is empty, as the planner adds its levels, time and noise.
    """

    @cached_property
    def _variant(self) -> Variant | None:
        return planned_variant(self.op)

    def evaluate(self, x: Tensor) -> Tensor:
        bound = get_attribute(self.op, "bound")
        return x if self._variant is None else self._variant.response(x / bound, torch.sin) * bound


def planned_variant(op: object) -> Variant | None:
    """That of a bootstrap whose site is planned, and None for all else."""
    if not isinstance(op, logical.Bootstrap) or len(fields := ckks.stated_variant(op)) < len(ckks.VARIANT):
        return None
    return Variant(**fields) if op.get("bound") and op.get("slots") else None
