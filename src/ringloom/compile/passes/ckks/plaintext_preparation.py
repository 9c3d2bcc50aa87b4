"""Makes the encoding of each public operand an operation.

Once its depth and scale are known it is freed from its ciphertext, so that it can be shared, hoisted and done ahead.
"""

from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from ringloom.ir import Builder, state_of, value_role
from ringloom.ir.analysis.constants import literal
from ringloom.ir.analysis.state import CkksStates, config_in
from ringloom.ir.dialects import ckks, logical
from ringloom.ir.dialects.core import is_pinned
from ringloom.ir.rewriting import leaf_operations
from ringloom.ir.types import OPEN, is_encrypted
from ringloom.pipeline import Compilation, RewritePass, Rewriter

PREPARATIONS = tuple(ckks.PREPARE.values())


def emit_preparation(builder: Builder, operation: str, public: SSAValue, x: SSAValue) -> SSAValue:
    """The plaintext with which to "add" a public value to x, or to "multiply" x by it."""
    role = "static" if state_of(public).get("role") == "static" else str(value_role(public))
    mode = ckks.scale_mode(operation, role)
    cls = ckks.PREPARE[operation, role]
    return builder.emit(cls, public, x, name="plaintext", operation=operation, source_role=role, scale_mode=mode)


def needs_preparation(op: Operation) -> bool:
    """Whether an operation has a public operand that no preparation gave."""
    return any(not is_encrypted(value) and not isinstance(value.owner, PREPARATIONS) for value in op.operands)


@dataclass(frozen=True)
class InsertPlaintextPreparationPass(RewritePass):
    """Readies arithmetic with a public operand: the encrypted one goes first, and the public one through
    `ckks.prepare`.

    A difference becomes a sum, with negations.
    """

    name = "insert-plaintext-preparation"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        for op in leaf_operations(compilation.program):
            if not isinstance(op, logical.Add | logical.Subtract | logical.Multiply) or not needs_preparation(op):
                continue
            problems = op.spec.problems(op)
            if problems or not any(map(is_encrypted, op.operands)):
                rewriter.skip(op, problems[0] if problems else "it has no encrypted operand")
                continue
            builder, public_first = Builder.before(op), not is_encrypted(op.operands[0])
            x, public = reversed(op.operands[:]) if public_first else op.operands[:]
            negate_result = False
            if isinstance(op, logical.Subtract):
                if not public_first and (number := literal(public)) is not None:
                    public = builder.constant(-number)
                else:
                    x, negate_result = builder.emit(logical.Negate, x), not public_first
            cls, operation = (
                (logical.Multiply, "multiply") if isinstance(op, logical.Multiply) else (logical.Add, "add")
            )
            operands = (x, emit_preparation(builder, operation, public, x))
            value = builder.create(cls, operands, op.result_types, op.attributes).result
            rewriter.replace(op, builder.emit(logical.Negate, value, type=value.type) if negate_result else value)


@dataclass(frozen=True)
class LowerMessagePreparationPass(RewritePass):
    """Turns each preparation whose depth and scale are known into `ckks.encode`."""

    name = "lower-message-preparation"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        states = CkksStates(config_in(compilation.workspace)).solve(compilation.program)
        for op in leaf_operations(compilation.program):
            if not isinstance(op, PREPARATIONS) or is_pinned(op):
                continue
            if problems := op.spec.problems(op):
                rewriter.skip(op, problems[0])
            elif op.get("source_role") == "plaintext":
                rewriter.replace(op, op.operands[0])
            elif "depth" in (state := states.get(op.result, OPEN)) and "scale" in state:
                facts = {"depth": state["depth"], "scale": float(state["scale"]), "broadcast": True}
                encoding = Builder.before(op).create(ckks.Encode, op.operands[:1], op.result_types, facts)
                rewriter.replace(op, encoding.result)
            else:
                rewriter.skip(op, "it awaits the depth and the scale of its ciphertext")
