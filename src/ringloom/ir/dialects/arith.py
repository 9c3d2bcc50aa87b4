"""The meaning of the upstream `arith` operations on scalars, for the interpreter and for constant folding alike."""

import operator
from collections.abc import Callable
from typing import Any

from xdsl.dialects import arith
from xdsl.dialects.builtin import Float64Type, FloatAttr, IndexType, IntegerAttr, IntegerType
from xdsl.ir import Attribute, Operation

from ringloom.ir.attributes import get_attribute


def _quotient(a: int, b: int) -> int:
    """a / b, rounded towards zero."""
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


# Integers reach these as signed values.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": _quotient,
    "arith.remsi": lambda a, b: a - b * _quotient(a, b),
    "arith.floordivsi": operator.floordiv,
    "arith.ceildivsi": lambda a, b: -(-a // b),
    "arith.minsi": min,
    "arith.maxsi": max,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.index_cast": int,
    "arith.extsi": int,
    "arith.trunci": int,
    "arith.addf": operator.add,
    "arith.subf": operator.sub,
    "arith.mulf": operator.mul,
    "arith.divf": operator.truediv,
    "arith.negf": operator.neg,
    "arith.sitofp": float,
    "arith.fptosi": int,
}
_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}

OPERATION_NAMES = (*_FUNCTIONS, "arith.constant", "arith.cmpi", "arith.cmpf", "arith.select")


def _width(kind: Attribute) -> int:
    """The bits of an integer type; zero for another."""
    return kind.width.data if isinstance(kind, IntegerType) else 64 * isinstance(kind, IndexType)


def _signed(value: Any, width: int) -> Any:
    return (int(value) + 2 ** (width - 1)) % 2**width - 2 ** (width - 1) if width else value


def is_scalar_type(kind: Attribute) -> bool:
    return isinstance(kind, IndexType | Float64Type) or 0 < _width(kind) <= 64


def to_scalar(value: Any, kind: Attribute) -> bool | int | float:
    """A number or a tensor of one element, as a value of `i1`, another integer type or `f64`."""
    width = _width(kind)
    if width == 1:
        return bool(value)
    return _signed(value, width) if width else float(value)


def scalar_function(op: Operation) -> Callable[..., Any] | None:
    """What an `arith` operation computes from its operands; `None` if it is not supported."""
    if isinstance(op, arith.SelectOp):
        return (lambda condition, a, b: a if condition else b) if is_scalar_type(op.cond.type) else None
    if op.name not in OPERATION_NAMES or not all(map(is_scalar_type, (*op.operand_types, *op.result_types))):
        return None
    kind = op.result_types[0]
    if isinstance(op, arith.ConstantOp):
        if not isinstance(op.value, IntegerAttr | FloatAttr):
            return None
        constant = to_scalar(op.value.value.data, kind)
        return lambda: constant
    width = _width(op.operand_types[0])
    if op.name in ("arith.cmpi", "arith.cmpf"):
        return _comparison(get_attribute(op, "predicate"), width)
    function = _FUNCTIONS[op.name]
    return lambda *values: to_scalar(_signed(function(*(_signed(v, width) for v in values)), _width(kind)), kind)


def _comparison(predicate: int, width: int) -> Callable[[Any, Any], bool] | None:
    names = arith.CMPI_COMPARISON_OPERATIONS if width else arith.CMPF_COMPARISON_OPERATIONS
    name = names[predicate] if 0 <= predicate < len(names) else ""
    if name[-2:] not in _ORDERS:
        return None
    order, other = _ORDERS[name[-2:]], name.startswith("u")
    if not width:
        return lambda a, b: other if a != a or b != b else order(a, b)
    if other:
        return lambda a, b: order(a % 2**width, b % 2**width)
    return lambda a, b: order(_signed(a, width), _signed(b, width))
