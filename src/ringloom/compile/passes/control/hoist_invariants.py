"""Loop-invariant motion."""

from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects import arith, scf
from xdsl.ir import Block, Operation

from ringloom.ir import Builder
from ringloom.ir.analysis.constants import rounds_of
from ringloom.ir.analysis.control import blocks_of
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.dialects import core, torch
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import is_terminator, open_operations
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class HoistInvariantsPass(RewritePass):
    """Moves what is the same in every round, such as an encoding or a key switch's digits, in front of its loop.

    From a loop that may run no round, it moves only what cannot fail on the values of public data.
    """

    name: ClassVar[str] = "hoist-invariants"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        effects = Effects(compilation.program)
        for loop in open_operations(compilation.program, region_first=True):
            if not isinstance(loop, scf.ForOp | scf.WhileOp):
                continue
            for position, block in enumerate(blocks_of(loop)):
                runs = bool(rounds_of(loop)) if isinstance(loop, scf.ForOp) else position == 0
                for op in list(block.ops):
                    if is_terminator(op) or not _is_invariant(op, block):
                        continue
                    if not effects.is_movable(op):
                        rewriter.skip(op, "it has an effect, or touches storage that may be written")
                    elif not (runs or _cannot_fail(op)):
                        rewriter.skip(op, "it may fail, and the loop may never reach it")
                    else:
                        op.detach()
                        Builder.before(loop).insert(op, keep_location=True)
                        rewriter.changed()


def _is_invariant(op: Operation, block: Block) -> bool:
    """Whether neither an operation nor any in its regions reads a value of the block."""
    owners = (operand.owner for nested in op.walk() for operand in nested.operands)
    return all((owner if isinstance(owner, Block) else owner.parent) is not block for owner in owners)


def _cannot_fail(op: Operation) -> bool:
    """A Torch call, a cast of a tensor or a division can fail on values that the loop's condition rules out."""
    if isinstance(op, Op):
        return not isinstance(op, torch.Call | core.Cast) and not op.regions
    return isinstance(op, arith.ConstantOp | arith.AddiOp | arith.SubiOp | arith.MuliOp | arith.CmpiOp | arith.SelectOp)
