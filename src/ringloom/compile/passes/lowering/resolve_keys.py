"""Makes the key of each key switch an operand."""

from dataclasses import dataclass
from typing import ClassVar

from ringloom.ir import Builder, state_of
from ringloom.ir.analysis.state import config_in
from ringloom.ir.blocks import executed_operations
from ringloom.ir.dialects import ckks
from ringloom.ir.key_operands import KEYED, emit_key, key_names
from ringloom.ir.operations import Op
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class ResolveKeyOperandsPass(RewritePass):
    """Gives each rotation and conjugation a reference to its key, whether or not that is bound yet.

    So does a relinearization of a value that is known to have three components.
    """

    name: ClassVar[str] = "resolve-key-operands"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        config = config_in(compilation.workspace)
        for op in executed_operations(compilation.program):
            if not isinstance(op, KEYED) or op.spec.problems(op):
                continue
            if config is None:
                rewriter.skip(op, "it awaits a configuration: set workspace[CkksConfig]")
            elif len(op.operands) > 1 or not (names := key_names(op, config)) or _may_need_none(op):
                rewriter.kept()
            else:
                op.operands = [op.operands[0], *(emit_key(Builder.before(op), name).result for name in names)]
                rewriter.changed()


def _may_need_none(op: Op) -> bool:
    return isinstance(op, ckks.Relinearize) and state_of(op.operands[0]).get("components") is None
