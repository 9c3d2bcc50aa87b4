"""Algebraic identities."""

import cmath
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue

from ringloom.compile.passes.algebra.arithmetic import ArithmeticFinder, Operators, can_fold
from ringloom.ir import Builder
from ringloom.ir.analysis.constants import literal
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import replace
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class SimplifyArithmeticPass(RewritePass):
    """Removes x + 0, x · 1 and −(−x), folds negations and chains of constants, and factors x·a + y·a.

    A product with ±1 or 2 then takes no level. A `ckks` product sets a scale, so only negations fold there.
    """

    name = "simplify-arithmetic"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        arithmetic = ArithmeticFinder(compilation.program)
        for op, operators in arithmetic.operations():
            if op.parent is None:
                continue
            original = op
            while (value := _Rules(arithmetic, op, operators).first()) is not None:
                operands = op.operands[:]
                if op is original:
                    rewriter.replace(op, value)
                else:
                    replace(op, [value])
                arithmetic.erase_unused(operands)
                if not (
                    value.uses and isinstance(value.owner, Op) and arithmetic.operators_of(value.owner) is operators
                ):
                    break
                op = value.owner
            if original.parent is not None:
                rewriter.kept()


def _with_number(op: Op) -> tuple[SSAValue, Any] | None:
    """The encrypted operand and the constant of a binary operation that has one."""
    for x, other in (op.operands[:], op.operands[::-1]):
        if is_encrypted(x) and (number := literal(other)) is not None:
            return x, number
    return None


class _Rules:
    """Each rule gives a value equal to the result of one operation, and builds nothing unless it applies."""

    def __init__(self, arithmetic: ArithmeticFinder, op: Op, operators: Operators) -> None:
        self._arithmetic, self._op, self._operators = arithmetic, op, operators
        self._builder = Builder.before(op)

    def first(self) -> SSAValue | None:
        op, operators = self._op, self._operators
        if isinstance(op, operators.negate):
            inner = self._arithmetic.source(op.operands[0], operators.negate)
            return None if inner is None else self._existing(inner.operands[0])
        if isinstance(op, operators.rotate):
            return None
        rules = self._product_rules() if type(op) is operators.multiply else self._sum_rules()
        return next((value for value in rules if value is not None), None)

    def _existing(self, value: SSAValue) -> SSAValue | None:
        return value if self._arithmetic.effects.share(self._op.result, value) else None

    def _emit(self, cls: type[Op], *operands: SSAValue) -> SSAValue:
        return self._builder.create(cls, operands, self._op.result_types, self._op.attributes).result

    def _chain(self, x: SSAValue, number: Any) -> SSAValue | None:
        """Joins the constant to that of a like operation before it."""
        inner = self._arithmetic.source(x, type(self._op))
        if inner is None or not x.has_one_use() or (pair := _with_number(inner)) is None:
            return None
        multiplies = type(inner) is self._operators.multiply
        total = pair[1] * number if multiplies else pair[1] + number
        fits = can_fold(pair[1], number) if multiplies else cmath.isfinite(total)
        return self._emit(type(inner), pair[0], self._builder.constant(total)) if fits else None

    def _product_rules(self) -> Iterator[SSAValue | None]:
        if (pair := _with_number(self._op)) is None:
            return
        x, number = pair
        yield self._existing(x) if number == 1 else None
        yield self._chain(x, number)
        yield self._emit(self._operators.negate, x) if number == -1 else None
        yield self._emit(self._operators.add, x, x) if number == 2 else None
        if negation := self._arithmetic.source(x, self._operators.negate):
            yield self._emit(type(self._op), negation.operands[0], self._builder.constant(-number))

    def _sum_rules(self) -> Iterator[SSAValue | None]:
        op, operators, source = self._op, self._operators, self._arithmetic.source
        (a, b), adds = op.operands, isinstance(op, operators.add)
        if (pair := _with_number(op)) is not None:
            x, number = pair
            if number == 0:
                yield self._existing(x) if adds or x is a else self._emit(operators.negate, x)
            if adds:
                yield self._chain(x, number)
            elif x is a:
                yield self._emit(operators.add, x, self._builder.constant(-number))
        if is_encrypted(a) and is_encrypted(b):
            if negation := source(b, operators.negate):
                yield self._emit(operators.subtract if adds else operators.add, a, negation.operands[0])
            if adds and (negation := source(a, operators.negate)):
                yield self._emit(operators.subtract, b, negation.operands[0])
            yield self._factor(source(a, operators.multiply), source(b, operators.multiply))

    def _factor(self, left: Op | None, right: Op | None) -> SSAValue | None:
        """x·a ± y·a = (x ± y)·a, where nothing else uses the products."""
        if (
            left is None
            or right is None
            or not all(p.result.has_one_use() and p.parent is self._op.parent for p in (left, right))
        ):
            return None
        for shared, x in (left.operands[:], left.operands[::-1]):
            for other, y in (right.operands[:], right.operands[::-1]):
                same = shared is other or (literal(shared) is not None and literal(shared) == literal(other))
                if same and is_encrypted(x) and is_encrypted(y) and x.type == y.type:
                    return self._emit(type(left), self._builder.emit(type(self._op), x, y, type=x.type), shared)
        return None
