"""Optimisations of loops, branches and calls."""

from dataclasses import dataclass

from xdsl.dialects import arith, func, scf
from xdsl.dialects import arith as upstream
from xdsl.dialects.builtin import Float64Type, FloatAttr, IndexType, IntegerAttr, IntegerType
from xdsl.ir import Block, Operation, SSAValue

from ringloom.ir import Builder, value_role
from ringloom.ir.analysis.constants import Constants, Known, rounds_of
from ringloom.ir.analysis.control import CallGraph, blocks_of, is_private
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.dialects import core, torch
from ringloom.ir.dialects.core import is_pinned
from ringloom.ir.locations import describe
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import definer, inline_block, is_attached, is_fixed, is_terminator, open_operations
from ringloom.ir.unrolling import unroll
from ringloom.pipeline import Compilation, DecisionRecord, RewritePass, Rewriter


@dataclass(frozen=True)
class InlineCallsPass(RewritePass):
    """Inlines a function if that adds at most `budget` operations to the program, and never a recursive one.

    A private function with one call always qualifies, since it goes away.
    """

    budget: int = 256
    name = "inline-calls"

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


@dataclass(frozen=True)
class PropagateConstantsPass(RewritePass):
    """Replaces public scalars that never vary by constants, and removes the branches and loops that cannot run."""

    name = "propagate-constants"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        program = compilation.program
        facts, effects = Constants().solve(program), Effects(program)
        for value, fact in list(facts.items()):
            if fact is None or not value.uses or isinstance(value.owner, core.Constant | upstream.ConstantOp):
                continue
            if is_fixed(definer(value)) or (constant := _materialise(value, fact)) is None:
                continue
            facts[constant] = fact
            owner = value.owner
            if (
                isinstance(owner, Operation)
                and not owner.regions
                and len(owner.results) == 1
                and effects.is_removable(owner)
            ):
                rewriter.replace(owner, constant)
            else:
                value.replace_all_uses_with(constant)
                rewriter.changed()
        for op in open_operations(program, region_first=True):
            if is_attached(op, program) and not is_fixed(op) and (values := _without_control(op, facts)) is not None:
                facts.update(
                    {new: facts.get(old) for old, new in zip(op.results, values, strict=True) if new not in facts}
                )
                rewriter.replace(op, *values)


def _materialise(value: SSAValue, fact: Known) -> SSAValue | None:
    builder, kind = Builder.after(value), value.type
    if isinstance(kind, IndexType | IntegerType):
        return builder.insert(upstream.ConstantOp(IntegerAttr(int(fact.value), kind))).result
    if isinstance(kind, Float64Type):
        return builder.insert(upstream.ConstantOp(FloatAttr(float(fact.value), kind))).result
    return builder.constant(fact.value, kind) if value_role(value) == "message" else None


def _without_control(op: Operation, facts: dict[SSAValue, Known | None]) -> list[SSAValue] | None:
    """The results of an operation whose choice is settled. The code that runs is put before it."""
    if isinstance(op, scf.ForOp):
        return list(op.iter_args) if rounds_of(op) == 0 else None
    if isinstance(op, scf.IfOp | upstream.SelectOp) and (condition := facts.get(op.operands[0])) is not None:
        if isinstance(op, upstream.SelectOp):
            return [op.operands[1 if condition.value else 2]]
        taken: Block | None = op.regions[0 if condition.value else 1].first_block
        return [] if taken is None else inline_block(taken, (), Builder.before(op))
    if isinstance(op, scf.WhileOp):
        first = next(blocks_of(op))
        if first.last_op and (condition := facts.get(first.last_op.operands[0])) is not None and not condition.value:
            return inline_block(first, op.operands, Builder.before(op))[1:]
    return None


@dataclass(frozen=True)
class UnrollLoopsPass(RewritePass):
    """Unrolls an `scf.for` with constant bounds wholly, inner loops first, if that adds at most `budget` operations."""

    budget: int = 32
    name = "unroll-loops"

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


@dataclass(frozen=True)
class HoistInvariantsPass(RewritePass):
    """Moves what is the same in every round, such as an encoding or a key switch's digits, in front of its loop.

    From a loop that may run no round, it moves only what cannot fail on the values of public data.
    """

    name = "hoist-invariants"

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
