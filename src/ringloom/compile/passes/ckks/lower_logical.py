"""From arithmetic on slots to the operations of the engine, with the changes of domain before a product."""

from dataclasses import dataclass

from xdsl.ir import SSAValue

from ringloom.compile.passes.ckks.obligations import RELINEARIZATION, RESCALE
from ringloom.ir import Builder, value_role
from ringloom.ir.analysis.state import CkksStates
from ringloom.ir.ckks_state import COEFFICIENT
from ringloom.ir.dialects import ckks, logical
from ringloom.ir.dialects.core import OBLIGATIONS
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import leaf_operations
from ringloom.ir.types import OPEN, is_encrypted
from ringloom.pipeline import Compilation, RewritePass, Rewriter

# Each logical operation's form for encrypted operands, and for a plaintext as the second.
_LOWERINGS: dict[type, tuple[type[Op], type[Op] | None]] = {
    logical.Add: (ckks.Add, ckks.AddPlaintext),
    logical.Subtract: (ckks.Subtract, None),
    logical.Multiply: (ckks.Multiply, ckks.MultiplyPlaintext),
    logical.Negate: (ckks.Negate, None),
    logical.Rotate: (ckks.Rotate, None),
    logical.Conjugate: (ckks.Conjugate, None),
    logical.BlockTransform: (ckks.BlockTransform, None),
    logical.Polynomial: (ckks.Polynomial, None),
}
_OWED = {ckks.Multiply: (RELINEARIZATION, RESCALE), ckks.MultiplyPlaintext: (RESCALE,)}


def ckks_form(kind: type, with_plaintext: bool) -> type[Op] | None:
    return _LOWERINGS[kind][with_plaintext]


@dataclass(frozen=True)
class LowerLogicalToCkksPass(RewritePass):
    """Lowers each operation whose public operand is prepared. It inserts no relinearization and no rescale.

    With `obligations`, each product records that it owes them, and the program is not ready until it has paid.
    """

    obligations: bool = True
    name = "lower-logical-to-ckks"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        for op in leaf_operations(compilation.program):
            if not isinstance(op, Op) or type(op) not in _LOWERINGS:
                continue
            roles = [value_role(operand) for operand in op.operands]
            is_mixed = roles == ["encrypted", "plaintext"]
            cls = ckks_form(type(op), is_mixed) if is_mixed or {*roles} <= {"encrypted", None} else None
            if (problems := op.spec.problems(op)) or cls is None:
                rewriter.skip(op, problems[0] if problems else "its public operand awaits insert-plaintext-preparation")
                continue
            attributes = (
                {**op.attributes, OBLIGATIONS: _OWED[cls]} if self.obligations and cls in _OWED else op.attributes
            )
            rewriter.replace(op, *Builder.before(op).create(cls, op.operands, op.result_types, attributes).results)


@dataclass(frozen=True)
class InsertMultiplyNttTransitionsPass(RewritePass):
    """Puts `to_ntt` on each factor known to be in the coefficient domain. Few are: results stay in the NTT domain."""

    name = "insert-multiply-ntt-transitions"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        states = CkksStates().solve(compilation.program)
        for op in leaf_operations(compilation.program):
            if not isinstance(op, logical.Multiply | ckks.Multiply | ckks.MultiplyPlaintext):
                continue
            converted: dict[SSAValue, SSAValue] = {
                factor: Builder.before(op).emit(ckks.ToNtt, factor)
                for factor in dict.fromkeys(op.operands)
                if is_encrypted(factor) and states.get(factor, OPEN).get("domain") == COEFFICIENT
            }
            if converted:
                op.operands = [converted.get(factor, factor) for factor in op.operands]
                rewriter.changed()
            else:
                rewriter.kept()
