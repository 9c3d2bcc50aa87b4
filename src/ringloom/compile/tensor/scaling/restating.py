"""Rewrites a program to work on stored values, once their storage scales are known."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.tensor.emitter import Emitter, Materials, Traced, material_of
from ringloom.compile.tensor.maps.compose import scale_inputs, scale_outputs, scales_in_place
from ringloom.compile.tensor.maps.constructors import compact
from ringloom.compile.tensor.scaling.factors import ONE, SCALABLE, carried_through, contracted
from ringloom.compile.tensor.scaling.storage import is_one
from ringloom.compile.tensor.values import shape_of, within
from ringloom.ir import get_attribute
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import ContractOp, LinearOp, PolynomialOp
from ringloom.ir.rewriting import producer
from ringloom.ir.types import is_encrypted

Scaled = TypeVar("Scaled", Traced, Tensor)


def restate(
    block: Block,
    materials: Materials,
    factors: Mapping[SSAValue, Tensor],
    wanted: Mapping[tuple[Operation, int], Tensor],
) -> int:
    """Writes each operation anew on stored values, and returns how many multiplications by constants are gone.

    `factors` has the scale of each value. An operand in `wanted`, by its operation and position, is first brought
    to that scale.
    """
    stored: dict[SSAValue, SSAValue] = {}
    folded = 0
    for op in list(block.walk()):
        emitter = Emitter.before(op, materials)
        operands: list[Any] = [emitter.wrap(stored.get(operand, operand)) for operand in op.operands]
        given = [factors.get(operand, ONE) for operand in op.operands]
        for index, operand in enumerate(operands):
            if (op, index) in wanted:
                source = producer(op.operands[index]) if op.results == () else None
                emitter.builder.location = (source or op).location
                operands[index], given[index] = _times(operand, given[index] / wanted[op, index]), wanted[op, index]
        if not isinstance(op, SCALABLE) or not is_encrypted(op.results[0]):
            op.operands = [
                new.value if isinstance(new, Traced) else old for new, old in zip(operands, op.operands, strict=True)
            ]
            continue
        factor = factors[op.results[0]]
        result = _restated(op, materials, operands, given, factor)
        if (bounds := within(op.results[0])) and result.value.owner is op.prev_op:
            ends = torch.stack([bound / factor for bound in bounds])
            result.within(ends.min().item(), ends.max().item())
        folded += isinstance(op, semantic.Multiply) and result is operands[0]
        stored[op.results[0]] = result.value
    return folded


def _restated(op: Operation, materials: Materials, operands: list[Any], given: list[Tensor], factor: Tensor) -> Traced:
    """The result of `op` stored with the scale `factor`, from operands that are stored with the `given` scales."""
    x = operands[0]
    assert isinstance(x, Traced)
    if isinstance(op, PolynomialOp):
        kept = {name: get_attribute(op, name) for name in ("margin", "decided", "trimmed")}
        return x.polynomial(material_of(op, materials) / factor, **kept)
    if isinstance(op, LinearOp):
        linear = material_of(op, materials)
        if (carried := carried_through(linear, given[0])) is not None:
            before, after = ONE, compact(carried / factor)
        else:
            before, after = given[0], 1 / factor
        if not scales_in_place(linear, before, outputs=False):
            x, before = x * before, ONE
        linear = scale_inputs(linear, before)
        if not scales_in_place(linear, after, outputs=True):
            return _times(x.linear(linear), after)
        linear = scale_outputs(linear, after)
        return x.linear(replace(linear, gain=1.0) if is_one(ONE * linear.gain) else linear)
    if isinstance(op, semantic.Negate):
        return _times(x, -given[0] / factor)
    y = operands[1]
    if isinstance(op, ContractOp):
        product = x.contract(y, op.get("equation"), shape_of(op.result), op.get("sheared"))
        return _times(product, contracted(op, given) / factor)
    if isinstance(op, semantic.Multiply):
        ratio = given[0] * given[1] / factor
        if isinstance(y, Tensor):
            return _times(x, y * ratio)
        return _times(x * y, ratio) if y.encrypted else x * _times(y, ratio)
    x, y = _times(x, given[0] / factor), _times(y, given[1] / factor)
    return x + y if isinstance(op, semantic.Add) else x - y


def _times(x: Scaled, factor: Tensor) -> Scaled:
    """x · factor. A factor that is whole but for rounding is made whole, so that it takes no level."""
    whole = factor.round()
    return x if is_one(factor) else x * (whole if whole.all() and is_one(factor / whole) else factor)
