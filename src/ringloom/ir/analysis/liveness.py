"""Liveness: the values that a result or an effect depends on."""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ringloom.ir.analysis.control import is_sealed
from ringloom.ir.analysis.dataflow import BackwardAnalysis
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.rewriting import is_terminator


class Liveness(BackwardAnalysis[bool]):
    """A value that only feeds itself around an `scf.for` is dead."""

    def __init__(self, effects: Effects) -> None:
        self._effects = effects

    def initial(self, value: SSAValue) -> bool:
        return False

    def join(self, a: bool, b: bool) -> bool:
        return a or b

    def transfer(self, op: Operation, facts: Sequence[bool]) -> Sequence[bool]:
        count = len(op.operands)
        if is_sealed(op):
            return [True] * count
        if is_terminator(op):
            return [not isinstance(op.parent_op(), scf.ForOp | scf.IfOp)] * count
        needed = any(facts) or not self._effects.is_removable(op)
        return [needed] * 3 + [False] * (count - 3) if isinstance(op, scf.ForOp) else [needed] * count
