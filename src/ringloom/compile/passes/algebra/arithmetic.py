"""The same arithmetic in each dialect of the IR, so that one rule serves them all."""

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from ringloom.ir import Program
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.dialects import ckks, logical, semantic
from ringloom.ir.dialects.core import owes
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import erase, is_fixed, leaf_operations
from ringloom.ir.types import is_encrypted


@dataclass(frozen=True)
class Operators:
    """The operation classes of one dialect. Only where scales are not yet explicit may a product be rewritten."""

    add: type[Op]
    subtract: type[Op]
    negate: type[Op]
    rotate: type[Op]
    multiply: type[Op] | None


_DIALECTS = (
    Operators(semantic.Add, semantic.Subtract, semantic.Negate, semantic.Roll, semantic.Multiply),
    Operators(logical.Add, logical.Subtract, logical.Negate, logical.Rotate, logical.Multiply),
    Operators(ckks.Add, ckks.Subtract, ckks.Negate, ckks.Rotate, None),
)
_OPERATORS_OF = {cls: operators for operators in _DIALECTS for cls in vars(operators).values() if cls is not None}


def can_fold(a: complex, b: complex) -> bool:
    """Whether two constant factors may become one. A constant is encoded to a fixed absolute precision, so a small
    product would lose the digits that its factors keep."""
    size = abs(a * b)
    return size == 0 or min(abs(a), abs(b), 2**-10) <= size <= max(abs(a), abs(b), 2**20)


class ArithmeticFinder:
    """Finds the arithmetic on encrypted values that is well formed and free to be rewritten."""

    def __init__(self, program: Program) -> None:
        self.effects = Effects(program)
        self._program = program

    def operators_of(self, op: object) -> Operators | None:
        """The operators of the dialect of such an operation, and `None` for anything else."""
        if not isinstance(op, Op) or type(op) not in _OPERATORS_OF or op.spec.problems(op) or owes(op) or is_fixed(op):
            return None
        fits = is_encrypted(op.result) and any(map(is_encrypted, op.operands)) and self.effects.is_movable(op)
        return _OPERATORS_OF[type(op)] if fits else None

    def operations(self) -> list[tuple[Op, Operators]]:
        """All of them, in order."""
        leaves = leaf_operations(self._program)
        return [
            (op, operators) for op in leaves if isinstance(op, Op) and (operators := self.operators_of(op)) is not None
        ]

    def source(self, value: SSAValue, cls: type[Op] | None) -> Op | None:
        """The operation that gives a value, if it is such an operation of that class."""
        op = value.owner
        return op if isinstance(op, Op) and type(op) is cls and self.operators_of(op) else None

    def erase_unused(self, values: Iterable[SSAValue]) -> None:
        """Removes the arithmetic that only fed values which a rewrite no longer uses."""
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            op = value.owner
            if isinstance(op, Operation) and op.parent is not None and not value.uses and self.operators_of(op):
                waiting += op.operands
                erase(op)
