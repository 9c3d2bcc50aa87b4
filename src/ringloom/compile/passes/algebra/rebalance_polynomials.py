"""Regroups polynomials in one value, such as those written by Horner's rule."""

import cmath
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

from xdsl.ir import SSAValue

from ringloom.compile.passes.algebra.arithmetic import ArithmeticFinder, Operators, can_fold
from ringloom.compile.passes.algebra.powers import Products
from ringloom.ir import Builder
from ringloom.ir.analysis.constants import literal
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import users
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation, RewritePass, Rewriter
from ringloom.support.bits import floor_log2

# The highest degree that six levels allow. Expanding a longer polynomial into powers loses its precision.
_MAX_DEGREE = 63

Terms = dict[int, complex]


@dataclass(frozen=True)
class _Polynomial:
    """Σ terms[k] · x^k. A constant has no x."""

    x: SSAValue | None
    terms: Terms


@dataclass(frozen=True)
class RebalancePolynomialsPass(RewritePass):
    """Evaluates a polynomial with constant coefficients in ⌈log2(degree + 1)⌉ levels, by Estrin's scheme.

    It multiplies out only products with a single term, so it brings in no cancellation that the source did not have.
    """

    name: ClassVar[str] = "rebalance-polynomials"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        arithmetic = ArithmeticFinder(compilation.program)
        products = Products(compilation.program)
        operations = [(op, operators) for op, operators in arithmetic.operations() if operators.multiply is not None]
        known: dict[SSAValue, _Polynomial] = {}
        for op, operators in operations:
            if (polynomial := _polynomial(op, operators, known)) is not None:
                known[op.result] = polynomial
        # A value ends a polynomial where some user sees it as a whole.
        ends = {
            op
            for op, _ in operations
            if op.result in known and not all(_continues(user, op, known) for user in users(op.result))
        }
        renamed: dict[SSAValue, SSAValue] = {}
        for op, operators in operations:
            if op not in ends or len(terms := known[op.result].terms) < 2 or max(terms) < 2:
                continue
            x = known[op.result].x
            assert x is not None
            x = renamed.get(x, x)
            if max(terms).bit_length() >= products.depth(op.result) - products.depth(known[op.result].x or x):
                rewriter.kept()
                continue
            value = _Estrin(Builder.before(op), operators, products, x, op).evaluate(terms)
            assert isinstance(value, SSAValue)
            operands, renamed[op.result] = op.operands[:], value
            rewriter.replace(op, value)
            arithmetic.erase_unused(operands)


def _continues(user: object, op: Op, known: dict[SSAValue, _Polynomial]) -> bool:
    whole = known.get(user.results[0]) if isinstance(user, Op) and user.results else None
    return whole is not None and whole.x is known[op.result].x


def _polynomial(op: Op, operators: Operators, known: dict[SSAValue, _Polynomial]) -> _Polynomial | None:
    if isinstance(op, operators.rotate):
        return None
    parts = []
    for operand in op.operands:
        if (number := literal(operand)) is not None:
            parts.append(_Polynomial(None, {0: number}))
        elif not is_encrypted(operand):
            return None
        else:
            inside = (
                operand in known
                and type(operand.owner) in vars(operators).values()
                and operand.owner.parent is op.parent
            )
            parts.append(known[operand] if inside else _Polynomial(operand, {1: 1}))
    variables = {part.x for part in parts} - {None}
    if len(variables) > 1:
        return None
    a, b = parts[0].terms, parts[-1].terms
    if isinstance(op, operators.negate):
        terms = {k: -c for k, c in a.items()}
    elif type(op) is not operators.multiply:
        sign = 1 if isinstance(op, operators.add) else -1
        terms = {k: a.get(k, 0) + sign * b.get(k, 0) for k in a.keys() | b.keys()}
    elif min(len(a), len(b)) == 1 and all(can_fold(c, d) for c in a.values() for d in b.values()):
        terms = {j + k: c * d for j, c in a.items() for k, d in b.items()}
    else:
        return None
    terms = {k: c for k, c in terms.items() if c}
    fits = 0 < max(terms, default=0) <= _MAX_DEGREE and all(
        abs(c) < 1e300 and cmath.isfinite(c) for c in terms.values()
    )
    return _Polynomial(variables.pop(), terms) if fits else None


@dataclass(frozen=True)
class _Estrin:
    builder: Builder
    operators: Operators
    products: Products
    x: SSAValue
    root: Op

    def evaluate(self, terms: Terms) -> SSAValue | complex:
        """low + x^half · high, where half is the greatest power of two within the degree."""
        if max(terms, default=0) == 0:
            return terms.get(0, 0)
        multiply, kind = self.operators.multiply, self.root.result.type
        assert multiply is not None
        half = 1 << floor_log2(max(terms))
        power = self.products.build(self.builder, multiply, Counter({self.x: half}), kind)
        high = self.evaluate({k - half: c for k, c in terms.items() if k >= half})
        upper = power if high == 1 else self.products.multiply(self.builder, multiply, power, self._value(high), kind)
        low = self.evaluate({k: c for k, c in terms.items() if k < half})
        return upper if low == 0 else self.builder.emit(self.operators.add, upper, self._value(low), type=kind)

    def _value(self, part: SSAValue | complex) -> SSAValue:
        return part if isinstance(part, SSAValue) else self.builder.constant(part)
