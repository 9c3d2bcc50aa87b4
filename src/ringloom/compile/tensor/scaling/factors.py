"""How the factor of a storage scale passes through a linear map or a contraction."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.tensor.contraction import Contraction
from ringloom.compile.tensor.maps.constructors import compact
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.compile.tensor.scaling.storage import is_one
from ringloom.compile.tensor.values import shape_of
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import ContractOp, LinearOp, PolynomialOp

ONE = torch.ones((), dtype=torch.float64)
SCALABLE = (PolynomialOp, LinearOp, ContractOp, semantic.Add, semantic.Subtract, semantic.Multiply, semantic.Negate)


def contracted(op: Operation, factors: list[Tensor]) -> Tensor:
    """The scale of a contraction, from those of its operands."""
    if all(factor.numel() == 1 for factor in factors):
        return factors[0] * factors[1]
    contraction = Contraction.of(op)
    total = contraction(*(factor.expand(shape_of(x)) for factor, x in zip(factors, op.operands, strict=True)))
    return compact(total[0] / math.prod(contraction.lengths(contraction.summed)))


def spread_over(linear: LinearMap, factor: Tensor) -> tuple[Tensor, bool]:
    """For each output, the mean of `factor` over the inputs that it reads; and whether those agree for every output."""
    shape = (1,) * (len(linear.input_shape) - factor.dim()) + tuple(factor.shape)
    # The factors along which the scale is constant play no part, so a million rows cost nothing here.
    active = tuple(f for f in linear.factors if any(shape[axis] > 1 for axis in f.inputs))
    part = replace(linear.restricted(active), gain=1.0).map_values(torch.abs)
    values = factor.reshape(shape).expand(part.input_shape)
    weight = part.apply(factor.new_ones(part.input_shape))
    mean = (part.apply(values) / weight).where(weight > 0, factor.abs().max())
    return compact(mean), is_one((part.apply(values**2) / weight / mean**2)[weight > 0])


def carried_through(linear: LinearMap, factor: Tensor) -> Tensor | None:
    """The g with linear(factor · x) = g · linear(x), if there is one."""
    mean, exact = (factor, True) if factor.numel() == 1 else spread_over(linear, factor)
    return mean if exact else None
