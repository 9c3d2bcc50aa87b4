"""Makes the changes of domain before a product operations."""

from dataclasses import dataclass
from typing import ClassVar

from xdsl.ir import SSAValue

from ringloom.ir import Builder
from ringloom.ir.analysis.state import CkksStates
from ringloom.ir.ckks_state import COEFFICIENT
from ringloom.ir.dialects import ckks, logical
from ringloom.ir.rewriting import leaf_operations
from ringloom.ir.types import OPEN, is_encrypted
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class InsertMultiplyNttTransitionsPass(RewritePass):
    """Puts `to_ntt` on each factor known to be in the coefficient domain. Few are: results stay in the NTT domain."""

    name: ClassVar[str] = "insert-multiply-ntt-transitions"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        states = CkksStates().solve(compilation.program)
        for op in leaf_operations(compilation.program):
            if not isinstance(op, logical.Multiply | ckks.Multiply | ckks.MultiplyPlaintext):
                continue
            converted: dict[SSAValue, SSAValue] = {
                factor: Builder.before(op).emit(ckks.ToNtt, factor)
                for factor in dict.fromkeys(op.operands)
                if is_encrypted(factor) and states.get(factor, OPEN).get("domain") == COEFFICIENT
            }
            if converted:
                op.operands = [converted.get(factor, factor) for factor in op.operands]
                rewriter.changed()
            else:
                rewriter.kept()
