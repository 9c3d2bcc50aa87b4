"""The pass that places levels and bootstraps, and lowers logical operations to CKKS ones."""

from dataclasses import dataclass
from typing import ClassVar

from ringloom.ckks import CkksConfig
from ringloom.compile.passes.packing import Packing
from ringloom.compile.planning.assignment import lower_to_ckks
from ringloom.compile.planning.problem import require_workspace
from ringloom.ir.dialects import ckks
from ringloom.ir.locations import describe
from ringloom.pipeline import Compilation, DecisionRecord, RewritePass, Rewriter


@dataclass(frozen=True)
class AssignLevelsPass(RewritePass):
    """Runs each operation of a packed program at the depth, and bootstraps at the places, that take the least time.

    It leaves CKKS operations with every rescale, relinearization and scale explicit, and a `Profile` in the workspace.
    """

    name: ClassVar[str] = "assign-levels"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        require_workspace(compilation, self.name, CkksConfig, Packing)
        rewriter.changed(lower_to_ckks(compilation, compilation.workspace[CkksConfig]))
        for op in compilation.program.walk():
            if isinstance(op, ckks.Bootstrap):
                rewriter.decisions.append(DecisionRecord(describe(op), f"back to depth {op.get('depth')}"))
