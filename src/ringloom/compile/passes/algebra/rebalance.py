"""Regroups products and polynomials to the least multiplicative depth, and shares their parts."""

import cmath
import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TypeVar

from xdsl.ir import Attribute, Operation, SSAValue

from ringloom.compile.passes.algebra.arithmetic import ArithmeticFinder, Operators, can_fold
from ringloom.ir import Builder, Program
from ringloom.ir.analysis.constants import literal
from ringloom.ir.analysis.dataflow import ForwardAnalysis
from ringloom.ir.ckks_state import polynomial_levels
from ringloom.ir.dialects import logical, semantic
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import users
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation, RewritePass, Rewriter
from ringloom.support.bits import floor_log2

T = TypeVar("T")
# A product that others use too is looked into only if it has few factors, since a copy of it may have to be made.
_MAX_SHARED_FACTORS = 2
# The highest degree that six levels allow. Expanding a longer polynomial into powers loses its precision.
_MAX_DEGREE = 63

Terms = dict[int, complex]


class MultiplicativeDepth(ForwardAnalysis[int]):
    """The levels on the longest path to each value. It only guides choices, so a loop counts a few rounds."""

    def initial(self, value: SSAValue) -> int:
        return 0

    def join(self, a: int, b: int) -> int:
        return max(a, b)

    def widen(self, old: int, new: int) -> int:
        return old

    def transfer(self, op: Operation, facts: Sequence[int]) -> Sequence[int]:
        levels = int(isinstance(op, semantic.Multiply | logical.Multiply | logical.BlockTransform))
        if isinstance(op, logical.Polynomial) and op.get("coefficients"):
            levels = polynomial_levels(op)
        return [max(facts, default=0) + levels if is_encrypted(result) else 0 for result in op.results]


class Products:
    """Makes products of factors. One that the block already has, at no more depth, is used again."""

    def __init__(self, program: Program) -> None:
        self.depths = MultiplicativeDepth().solve(program)
        self._made: dict[tuple[object, ...], SSAValue] = {}

    def depth(self, value: SSAValue) -> int:
        return self.depths.get(value, 0)

    def note(self, op: Op) -> None:
        """Offers an existing product to the operations after it in its block."""
        self._made[op.parent, type(op), frozenset(op.operands)] = op.result

    def multiply(self, builder: Builder, cls: type[Op], a: SSAValue, b: SSAValue, kind: Attribute) -> SSAValue:
        known = self._made.get((builder.block, cls, frozenset((a, b))))
        if known is not None and isinstance(known.owner, Operation) and known.owner.parent is not None:
            return known
        op = builder.create(cls, (a, b) if is_encrypted(a) else (b, a), [kind])
        self.note(op)
        self.depths[op.result] = max(self.depth(a), self.depth(b)) + 1
        return op.result

    def build(self, builder: Builder, cls: type[Op], factors: Counter[SSAValue], kind: Attribute) -> SSAValue:
        """The product of factors with their exponents, at the least depth."""
        return _combine(factors, lambda x: x, self.depth, lambda a, b: self.multiply(builder, cls, a, b, kind))

    def least_depth(self, factors: Counter[SSAValue]) -> int:
        """The depth of what `build` would make."""
        return _combine(factors, self.depth, int, lambda a, b: max(a, b) + 1)


def _combine(
    factors: Counter[SSAValue], leaf: Callable[[SSAValue], T], depth: Callable[[T], int], multiply: Callable[[T, T], T]
) -> T:
    """Squares for the exponents, then gives the shallowest part a public factor or the next part, in turn."""
    order = count()
    public = [leaf(x) for x, exponent in factors.items() if not is_encrypted(x) for _ in range(exponent)]
    parts: list[tuple[int, int, T]] = []
    for x, exponent in factors.items():
        if not is_encrypted(x):
            continue
        square = leaf(x)
        for position in range(exponent.bit_length()):
            square = multiply(square, square) if position else square
            if (exponent >> position) & 1:
                heapq.heappush(parts, (depth(square), next(order), square))
    while public or len(parts) > 1:
        first = heapq.heappop(parts)[2]
        product = multiply(first, public.pop() if public else heapq.heappop(parts)[2])
        heapq.heappush(parts, (depth(product), next(order), product))
    return parts[0][2]


@dataclass(frozen=True)
class RebalanceProductsPass(RewritePass):
    """Regroups a product to the least depth, with powers by squaring: x·x·x·x·x·x·x·x takes three levels."""

    name = "rebalance-products"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        arithmetic = ArithmeticFinder(compilation.program)
        products = Products(compilation.program)
        operations = [op for op, operators in arithmetic.operations() if type(op) is operators.multiply]
        inner = {op for op in operations if _is_inner(arithmetic, op)}
        shared: dict[SSAValue, Counter[SSAValue]] = {}
        for op in operations:
            if op in inner:
                products.note(op)
                products.depths[op.result] = max(map(products.depth, op.operands)) + 1
                continue
            factors, result = _factors(op, inner, shared), op.result
            products.depths[result] = max(map(products.depth, op.operands)) + 1
            if products.least_depth(factors) < products.depth(result):
                operands, attributes = op.operands[:], op.attributes
                result = products.build(Builder.before(op), type(op), factors, op.result.type)
                if not arithmetic.effects.share(op.result, result):
                    result = op.result
                else:
                    assert isinstance(result.owner, Op)
                    result.owner.attributes = {**attributes, **result.owner.attributes}
                    rewriter.replace(op, result)
                    arithmetic.erase_unused(operands)
            if op.parent is not None:
                products.note(op)
                rewriter.kept()
            if len(factors) <= _MAX_SHARED_FACTORS and all(map(is_encrypted, factors)):
                shared[result] = factors


def _is_inner(arithmetic: ArithmeticFinder, op: Op) -> bool:
    """Whether a product only serves a like one in its block."""
    user = op.result.get_user_of_unique_use()
    return (
        user is not None and type(user) is type(op) and user.parent is op.parent and bool(arithmetic.operators_of(user))
    )


def _factors(root: Op, inner: set[Op], shared: dict[SSAValue, Counter[SSAValue]]) -> Counter[SSAValue]:
    factors: Counter[SSAValue] = Counter()
    waiting = list(reversed(root.operands))
    while waiting:
        value = waiting.pop()
        owner = value.owner
        if isinstance(owner, Op) and owner in inner:
            waiting += reversed(owner.operands)
        elif value in shared and type(owner) is type(root) and owner.parent is root.parent:
            factors.update(shared[value])
        else:
            factors[value] += 1
    return factors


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

    name = "rebalance-polynomials"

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
