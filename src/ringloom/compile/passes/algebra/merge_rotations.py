"""Spends fewer key switches on the same rotations."""

from dataclasses import dataclass

from xdsl.ir import SSAValue

from ringloom.ckks.keys.evaluation import EvaluationKeys
from ringloom.compile.passes.algebra.arithmetic import ArithmeticFinder, Operators
from ringloom.ir import Builder
from ringloom.ir.analysis.state import config_in
from ringloom.ir.dialects import semantic
from ringloom.ir.operations import Op
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class MergeRotationsPass(RewritePass):
    """Joins a rotation of a rotation, removes one by zero, and rotates a sum in place of two terms with one shift.

    Where the workspace has `evaluation_keys`, it forms no shift that they lack.
    """

    name = "merge-rotations"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        arithmetic = ArithmeticFinder(compilation.program)
        config = config_in(compilation.workspace)
        keys = compilation.workspace.get("evaluation_keys")
        for op, operators in arithmetic.operations():
            operands = op.operands[:]
            if isinstance(op, operators.add | operators.subtract):
                if (value := _rotate_sum(arithmetic, op, operators)) is not None:
                    rewriter.replace(op, value)
            elif isinstance(op, operators.rotate) and len(operands) == 1:
                x, shift = operands[0], op.get("shift")
                inner = _rotation(arithmetic, x, operators)
                if joined := inner is not None and x.has_one_use() and _axis(inner) == _axis(op):
                    assert inner is not None
                    x, shift = inner.operands[0], shift + inner.get("shift")
                period = op.get("slots") or (config.slots if config and not isinstance(op, semantic.Roll) else None)
                if (shift % period if period else shift) == 0 and arithmetic.effects.share(op.result, x):
                    rewriter.replace(op, x)
                elif not joined:
                    rewriter.kept()
                elif isinstance(keys, EvaluationKeys) and shift % keys.config.slots not in (0, *keys.request.rotations):
                    rewriter.skip(op, f"the evaluation keys have no rotation by {shift}")
                else:
                    attributes = {**op.attributes, "shift": shift}
                    rewriter.replace(op, Builder.before(op).create(type(op), [x], op.result_types, attributes).result)
            if op.parent is None:
                arithmetic.erase_unused(operands)


def _axis(op: Op) -> tuple[object, ...]:
    return op.get("dimension", -1), op.get("slots")


def _rotation(arithmetic: ArithmeticFinder, value: SSAValue, operators: Operators) -> Op | None:
    """The rotation that gives a value, unless it brings its own key."""
    op = arithmetic.source(value, operators.rotate)
    return op if op is not None and len(op.operands) == 1 else None


def _rotate_sum(arithmetic: ArithmeticFinder, op: Op, operators: Operators) -> SSAValue | None:
    a, b = (_rotation(arithmetic, operand, operators) for operand in op.operands)
    if a is None or b is None or (a.get("shift"), _axis(a)) != (b.get("shift"), _axis(b)):
        return None
    if not all(term.result.has_one_use() and term.parent is op.parent for term in (a, b)):
        return None
    builder = Builder.before(op)
    total = builder.create(type(op), (a.operands[0], b.operands[0]), op.result_types, op.attributes).result
    return builder.create(operators.rotate, [total], op.result_types, a.attributes).result
