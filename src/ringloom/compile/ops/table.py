"""The table of the operations on whole tensors."""

from xdsl.dialects import arith
from xdsl.ir import Operation

from ringloom.compile.ops import arithmetic, cast, public
from ringloom.compile.ops.bootstrap import Bootstrap
from ringloom.compile.ops.contract import Contract
from ringloom.compile.ops.function import Function
from ringloom.compile.ops.linear import Linear
from ringloom.compile.ops.normalize import Normalize
from ringloom.compile.ops.one_hot import OneHot
from ringloom.compile.ops.operation import TensorOperation
from ringloom.compile.ops.polynomial import Polynomial
from ringloom.compile.ops.softmax import Softmax
from ringloom.compile.tensor.emitter import Materials
from ringloom.ir.dialects import core, logical, semantic, tensor, torch
from ringloom.ir.operations import Op

# Each operation's class in the IR, the class that packing renames it to, and what it does on whole tensors in both.
_TABLE: list[tuple[type, type[Op] | None, type[TensorOperation]]] = [
    (semantic.Add, logical.Add, arithmetic.Add),
    (semantic.Subtract, logical.Subtract, arithmetic.Subtract),
    (semantic.Multiply, logical.Multiply, arithmetic.Multiply),
    (semantic.Negate, logical.Negate, arithmetic.Negate),
    (tensor.LinearOp, logical.Linear, Linear),
    (tensor.PolynomialOp, logical.Polynomial, Polynomial),
    (tensor.ContractOp, logical.Contract, Contract),
    (tensor.OneHotOp, logical.OneHot, OneHot),
    (tensor.FunctionOp, None, Function),
    (tensor.SoftmaxOp, None, Softmax),
    (tensor.NormalizeOp, None, Normalize),
    (logical.Bootstrap, None, Bootstrap),
    (logical.Zeros, None, cast.Zeros),
    (core.Cast, None, cast.Cast),
    (core.MaterialRef, None, public.Material),
    (arith.ConstantOp, None, public.Number),
    (torch.Call, None, public.Call),
]
PACKED_FORMS = {kind: packed for kind, packed, _ in _TABLE if packed}
_UNPACKED_FORMS: dict[type, type] = {packed: kind for kind, packed in PACKED_FORMS.items()}
_OPERATIONS = {kind: operation for kind, _, operation in _TABLE}


def meaning_of(op: Operation) -> type:
    """The class of the operation that does the same before packing."""
    return _UNPACKED_FORMS.get(type(op), type(op))


def tensor_operation(op: Operation, materials: Materials, single: bool = False) -> TensorOperation:
    """One that is not in the table answers from its own specification."""
    return _OPERATIONS.get(meaning_of(op), TensorOperation)(op, materials, single)
