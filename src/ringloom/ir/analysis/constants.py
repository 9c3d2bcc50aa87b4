"""Sparse conditional constant propagation (Wegman and Zadeck 1991) over public scalars."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects import arith as upstream
from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ringloom.ir.analysis.control import trip_count
from ringloom.ir.analysis.dataflow import ForwardAnalysis
from ringloom.ir.attributes import get_attribute
from ringloom.ir.dialects import arith, core, torch

_MAX_EXPONENT = 64
# The product of any two numbers below this is a finite float.
_MAX_MAGNITUDE = 2**500


@dataclass(frozen=True)
class Known:
    """A number that is known. The spelling tells 1 from 1.0, and 0.0 from −0.0."""

    value: bool | int | float
    spelling: str


def _known(value: object) -> Known | None:
    if isinstance(value, int | float) and abs(value) < _MAX_MAGNITUDE:
        return Known(value, repr(value))
    return None


class Constants(ForwardAnalysis[Known | None]):
    """Gives `None` to a value that may vary, and no fact to one in code that cannot run."""

    def initial(self, value: SSAValue) -> None:
        return None

    def join(self, a: Known | None, b: Known | None) -> Known | None:
        return a if a == b else None

    def constant(self, fact: Known | None) -> object:
        return None if fact is None else fact.value

    def transfer(self, op: Operation, facts: Sequence[Known | None]) -> Sequence[Known | None]:
        if isinstance(op, upstream.SelectOp):
            return [self.join(*facts[1:]) if facts[0] is None else facts[1 if facts[0].value else 2]]
        values = [fact.value for fact in facts if fact is not None]
        if len(values) < len(facts) or (function := _folder(op)) is None:
            return [None] * len(op.results)
        try:
            return [_known(function(*values))]
        except (ArithmeticError, TypeError, ValueError):
            # The failure belongs to the run that reaches it.
            return [None]


def _folder(op: Operation) -> Callable[..., Any] | None:
    if isinstance(op, core.Constant | core.Cast) and not op.spec.problems(op):
        kind = op.result.type
        if isinstance(op, core.Constant):
            return lambda: core.literal_of(op)
        return lambda value: arith.to_scalar(value, kind) if arith.is_scalar_type(kind) else value
    if isinstance(op, torch.Call) and (target := torch.audited_callable(op)):
        return (lambda *values: _call_operator(op, target, values)) if _is_operator(op) else None
    return arith.scalar_function(op)


def _is_operator(op: Operation) -> bool:
    return bool(get_attribute(op, torch.TARGET).startswith("_operator."))


def _call_operator(op: Operation, target: Callable[..., Any], values: Sequence[object]) -> object:
    args, kwargs = torch.call_arguments(op, values)
    if kwargs or not all(map(_known, args)) or (target.__name__ == "pow" and abs(args[-1]) > _MAX_EXPONENT):
        return None
    return target(*args)


def literal(value: SSAValue) -> Any:
    """The number that a constant operation gives this value, or `None`."""
    op = value.owner
    if (
        isinstance(op, core.Cast)
        and op.operands
        and isinstance(op.operands[0].owner, core.Constant)
        and (cast := _folder(op))
    ):
        number = literal(op.operands[0])
        return cast(number) if isinstance(number, int | float) else None
    if isinstance(op, core.Constant | upstream.ConstantOp) and (function := _folder(op)) is not None:
        number = function()
        return number if isinstance(number, int | float | complex) and abs(number) < _MAX_MAGNITUDE else None
    return None


def rounds_of(loop: scf.ForOp) -> int | None:
    """How often a loop with literal bounds runs."""
    return trip_count(*map(literal, loop.operands[:3]))
