"""Folds what sparse conditional constant propagation proves."""

from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects import arith as upstream
from xdsl.dialects import scf
from xdsl.dialects.builtin import Float64Type, FloatAttr, IndexType, IntegerAttr, IntegerType
from xdsl.ir import Block, Operation, SSAValue

from ringloom.ir import Builder, value_role
from ringloom.ir.analysis.constants import Constants, Known, rounds_of
from ringloom.ir.analysis.control import blocks_of
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.dialects import core
from ringloom.ir.rewriting import definer, inline_block, is_attached, is_fixed, open_operations
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class PropagateConstantsPass(RewritePass):
    """Replaces public scalars that never vary by constants, and removes the branches and loops that cannot run."""

    name: ClassVar[str] = "propagate-constants"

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
