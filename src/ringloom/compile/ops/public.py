"""Public work: constants, and the calls of PyTorch that run in the clear."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ringloom.compile.ops.operation import TensorOperation
from ringloom.compile.tensor.values import shape_of
from ringloom.ir import get_attribute
from ringloom.ir.dialects import torch as calls

_CONVERSIONS = (
    "double",
    "aten._to_copy.default",
    "aten.to.dtype",
    "aten.to.dtype_layout",
    "aten.to.device",
    "aten.view.dtype",
)
# Those that the compiler writes itself, and that have no tags.
_POINTWISE = {f"torch.{name}" for name in ("add", "sub", "mul", "pow", "log", "maximum", "clamp", "eq", "gt", "lt")}


class Material(TensorOperation):
    @cached_property
    def _constant(self) -> Tensor:
        return self.materials[get_attribute(self.op, "symbol")][None]

    def evaluate(self) -> Tensor:
        return self._constant


class Number(TensorOperation):
    def evaluate(self) -> int:
        return get_attribute(self.op, "value")


class Call(TensorOperation):
    def evaluate(self, *operands: Any) -> Any:
        if (target := calls.audited_callable(self.op)) is None:
            return super().evaluate(*operands)
        results = []
        for sample in range(max(map(len, operands))):
            args, kwargs = calls.call_arguments(self.op, [operand[sample % len(operand)] for operand in operands])
            results.append(target(*args, **kwargs))
        return torch.stack(results) if isinstance(results[0], Tensor) else tuple(results)

    def is_elementwise(self) -> bool:
        op = self.op
        converts = get_attribute(op, calls.TARGET) in _CONVERSIONS and shape_of(op.results[0]) == shape_of(
            op.operands[0]
        )
        is_pointwise = torch.Tag.pointwise in getattr(calls.audited_callable(op), "tags", ())
        return converts or is_pointwise or get_attribute(op, calls.TARGET) in _POINTWISE
