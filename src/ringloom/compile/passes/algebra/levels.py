"""The same arithmetic at each level of the IR, so that one rule serves them all."""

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
class Level:
    """The operation classes of one dialect. Only where scales are not yet explicit may a product be rewritten."""

    add: type[Op]
    subtract: type[Op]
    negate: type[Op]
    rotate: type[Op]
    multiply: type[Op] | None


_LEVELS = (
    Level(semantic.Add, semantic.Subtract, semantic.Negate, semantic.Roll, semantic.Multiply),
    Level(logical.Add, logical.Subtract, logical.Negate, logical.Rotate, logical.Multiply),
    Level(ckks.Add, ckks.Subtract, ckks.Negate, ckks.Rotate, None),
)
_LEVEL_OF = {cls: level for level in _LEVELS for cls in vars(level).values() if cls is not None}


def can_fold(a: complex, b: complex) -> bool:
    """Whether two constant factors may become one. A constant is encoded to a fixed absolute precision, so a small
    product would lose the digits that its factors keep."""
    size = abs(a * b)
    return size == 0 or min(abs(a), abs(b), 2**-10) <= size <= max(abs(a), abs(b), 2**20)


class Arithmetic:
    """Finds the arithmetic on encrypted values that is well formed and free to be rewritten."""

    def __init__(self, program: Program) -> None:
        self.effects = Effects(program)
        self._program = program

    def level_of(self, op: object) -> Level | None:
        """The level of such an operation, and `None` for anything else."""
        if not isinstance(op, Op) or type(op) not in _LEVEL_OF or op.spec.problems(op) or owes(op) or is_fixed(op):
            return None
        fits = is_encrypted(op.result) and any(map(is_encrypted, op.operands)) and self.effects.is_movable(op)
        return _LEVEL_OF[type(op)] if fits else None

    def operations(self) -> list[tuple[Op, Level]]:
        """All of them, in order."""
        leaves = leaf_operations(self._program)
        return [(op, level) for op in leaves if isinstance(op, Op) and (level := self.level_of(op)) is not None]

    def source(self, value: SSAValue, cls: type[Op] | None) -> Op | None:
        """The operation that gives a value, if it is such an operation of that class."""
        op = value.owner
        return op if isinstance(op, Op) and type(op) is cls and self.level_of(op) else None

    def erase_unused(self, values: Iterable[SSAValue]) -> None:
        """Removes the arithmetic that only fed values which a rewrite no longer uses."""
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            op = value.owner
            if isinstance(op, Operation) and op.parent is not None and not value.uses and self.level_of(op):
                waiting += op.operands
                erase(op)
