"""From arithmetic on tensors to arithmetic on slots, for values that are one ciphertext each."""

from dataclasses import dataclass

from xdsl.ir import SSAValue

from ringloom.ir import Builder, value_role
from ringloom.ir.analysis.state import config_in
from ringloom.ir.dialects import logical, semantic
from ringloom.ir.dialects.core import is_pinned
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import leaf_operations
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation, RewritePass, Rewriter

_LOWERINGS = {
    semantic.Add: (logical.Add, "_operator.add"),
    semantic.Subtract: (logical.Subtract, "_operator.sub"),
    semantic.Multiply: (logical.Multiply, "_operator.mul"),
    semantic.Negate: (logical.Negate, "_operator.neg"),
    semantic.Roll: (logical.Rotate, "torch.roll"),
}


@dataclass(frozen=True)
class LowerSemanticToLogicalPass(RewritePass):
    """Arithmetic with an encrypted operand becomes `logical`, and arithmetic on messages becomes Torch calls."""

    name = "lower-semantic-to-logical"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        config = config_in(compilation.workspace)
        for op in leaf_operations(compilation.program):
            if not isinstance(op, Op) or type(op) not in _LOWERINGS:
                continue
            if problem := _obstacle(op):
                rewriter.skip(op, problem)
                continue
            builder, (lowered, target) = Builder.before(op), _LOWERINGS[type(op)]
            if not is_encrypted(op.result):
                extra = (op.get("shift"), op.get("dimension", -1)) if isinstance(op, semantic.Roll) else ()
                value = builder.call(target, (*op.operands, *extra), type=op.result.type)
            elif isinstance(op, semantic.Roll) and op.get("slots") not in (None, config and config.slots):
                value = _roll_within(builder, op)
            else:
                attributes = {name: item for name, item in op.attributes.items() if name != "slots"}
                value = builder.create(lowered, op.operands, op.result_types, attributes).result
            rewriter.replace(op, value)


def _obstacle(op: Op) -> str | None:
    if problems := op.spec.problems(op):
        return problems[0]
    roles = {value_role(operand) for operand in op.operands}
    if is_encrypted(op.result) != ("encrypted" in roles):
        return "its result must be encrypted exactly when an operand is"
    if "plaintext" in roles and "encrypted" not in roles:
        return "a plaintext can only be combined with an encrypted value"
    if is_pinned(op) and ("encrypted" not in roles or op.get("slots") is not None):
        return "it requests an implementation, and would become other operations"
    if "encrypted" in roles and op.get("dimension", -1) != -1:
        return "only the last axis of an encrypted value can be rolled"
    return None


def _roll_within(builder: Builder, op: Op) -> SSAValue:
    """A roll that wraps at `slots`: two rotations, each masked to the slots that it gets right."""
    length, x = op.get("slots"), op.operands[0]
    shift = op.get("shift") % max(length, 1)
    if shift == 0:
        return builder.emit(logical.Rotate, x, type=op.result.type, shift=0)
    positions = builder.call("torch.arange", (length,))
    parts = [
        builder.emit(
            logical.Multiply, builder.emit(logical.Rotate, x, shift=by), builder.call(test, (positions, shift))
        )
        for by, test in ((shift, "_operator.ge"), (shift - length, "_operator.lt"))
    ]
    return builder.emit(logical.Add, *parts, type=op.result.type)
