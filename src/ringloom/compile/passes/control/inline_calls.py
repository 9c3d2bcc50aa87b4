"""Puts the body of a function in the place of its call."""

from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects import func

from ringloom.ir import Builder
from ringloom.ir.analysis.control import CallGraph, is_private
from ringloom.ir.rewriting import inline_block, is_fixed
from ringloom.pipeline import Compilation, DecisionRecord, RewritePass, Rewriter


@dataclass(frozen=True)
class InlineCallsPass(RewritePass):
    """Inlines a function if that adds at most `budget` operations to the program, and never a recursive one.

    A private function with one call always qualifies, since it goes away.
    """

    budget: int = 256
    name: ClassVar[str] = "inline-calls"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        calls = CallGraph(compilation.program)
        reached = {function: calls.reached_from(function) for function in calls.functions.values()}
        # A callee reaches fewer functions than its caller, so it is at its final size before it is copied.
        for callee in sorted(reached, key=lambda function: len({function, *reached[function]})):
            sites = [site for site in calls.calls_of[callee] if not is_fixed(site)]
            if not sites:
                continue
            size = sum(1 for _ in callee.body.walk()) - 1
            growth = (size - 1) * len(sites) - size * (is_private(callee) and sites == calls.calls_of[callee])
            obstacle = _obstacle(callee, reached[callee]) or (
                growth > self.budget and f"it would add {growth} operations"
            )
            choice, reason = ("call", obstacle) if obstacle else ("inline", f"it adds {growth} operations")
            rewriter.decisions.append(DecisionRecord(f"@{callee.sym_name.data}", choice, ("inline", "call"), reason))
            for site in sites:
                if obstacle:
                    rewriter.skip(site, obstacle)
                else:
                    rewriter.replace(site, *inline_block(callee.body.block, site.operands, Builder.before(site)))


def _obstacle(callee: func.FuncOp, reached: list[func.FuncOp]) -> str | None:
    if callee in reached:
        return "it is recursive"
    return None if len(callee.body.blocks) == 1 and callee.get_return_op() else "it is not one block that returns"
