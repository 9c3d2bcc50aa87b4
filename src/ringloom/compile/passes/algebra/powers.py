"""Builds products at the least multiplicative depth, and shares their parts."""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeVar

from xdsl.ir import Attribute, Operation, SSAValue

from ringloom.ir import Builder, Program
from ringloom.ir.analysis.dataflow import ForwardAnalysis
from ringloom.ir.ckks_state import polynomial_levels
from ringloom.ir.dialects import logical, semantic
from ringloom.ir.operations import Op
from ringloom.ir.types import is_encrypted

T = TypeVar("T")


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
