"""The table of operations."""

from xdsl.ir import Operation

from ringloom.ir.dialects import core, logical, semantic, tensor
from ringloom.ir.operations import Op

PACKED_FORMS: dict[type, type[Op]] = {
    semantic.Add: logical.Add,
    semantic.Subtract: logical.Subtract,
    semantic.Multiply: logical.Multiply,
    semantic.Negate: logical.Negate,
    tensor.LinearOp: logical.Linear,
    tensor.PolynomialOp: logical.Polynomial,
    tensor.ContractOp: logical.Contract,
    tensor.OneHotOp: logical.OneHot,
}
"""Packing renames these operations, and leaves what they mean on whole tensors as it is."""
_MEANINGS: dict[type, type] = {logical.Bootstrap: core.Cast, **{new: old for old, new in PACKED_FORMS.items()}}


def meaning_of(op: Operation) -> type:
    """The class of the operation that does the same before packing."""
    return _MEANINGS.get(type(op), type(op))
