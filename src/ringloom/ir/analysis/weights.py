"""Weights: the public values that depend on materials and literals alone, and so are the same in every call."""

from xdsl.ir import SSAValue

from ringloom.ir.analysis.effects import Effects
from ringloom.ir.blocks import executed_operations, is_control
from ringloom.ir.dialects import core
from ringloom.ir.program import Program
from ringloom.ir.types import is_encrypted, state_of


def weight_values(program: Program) -> set[SSAValue]:
    """Keys are not among them, since they differ between the servers of one program, nor is what may be written to."""
    effects, weights = Effects(program), set[SSAValue]()
    for op in executed_operations(program):
        fixed = weights.issuperset(op.operands) and not (is_control(op) or isinstance(op, core.ResourceRef))
        if fixed and effects.is_movable(op) and not any(is_encrypted(x) or "key" in state_of(x) for x in op.results):
            weights.update(op.results)
    return weights
