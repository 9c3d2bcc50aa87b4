"""Writes out the rounds of short loops."""

from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects import scf

from ringloom.ir.analysis.constants import rounds_of
from ringloom.ir.dialects.core import is_pinned
from ringloom.ir.locations import describe
from ringloom.ir.rewriting import open_operations
from ringloom.ir.unrolling import unroll
from ringloom.pipeline import Compilation, DecisionRecord, RewritePass, Rewriter


@dataclass(frozen=True)
class UnrollLoopsPass(RewritePass):
    """Unrolls an `scf.for` with constant bounds wholly, inner loops first, if that adds at most `budget` operations."""

    budget: int = 32
    name: ClassVar[str] = "unroll-loops"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        for loop in open_operations(compilation.program, region_first=True):
            if not isinstance(loop, scf.ForOp) or is_pinned(loop):
                continue
            if (rounds := rounds_of(loop)) is None:
                rewriter.skip(loop, "its bounds are not constants")
                continue
            growth = (rounds - 1) * max(sum(1 for _ in loop.body.walk()) - 1, 1)
            choice = "unroll" if growth <= self.budget else "loop"
            reason = f"{rounds} rounds add {growth} operations"
            rewriter.decisions.append(DecisionRecord(describe(loop), choice, ("unroll", "loop"), reason))
            if choice == "unroll":
                unroll(loop, max(rounds, 1))
                rewriter.changed()
            else:
                rewriter.skip(loop, reason)
