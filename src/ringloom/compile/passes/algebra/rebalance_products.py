"""Regroups chains of products."""

from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

from xdsl.ir import SSAValue

from ringloom.compile.passes.algebra.arithmetic import ArithmeticFinder
from ringloom.compile.passes.algebra.powers import Products
from ringloom.ir import Builder
from ringloom.ir.operations import Op
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation, RewritePass, Rewriter

# A product that others use too is looked into only if it has few factors, since a copy of it may have to be made.
_MAX_SHARED_FACTORS = 2


@dataclass(frozen=True)
class RebalanceProductsPass(RewritePass):
    """Regroups a product to the least depth, with powers by squaring: x·x·x·x·x·x·x·x takes three levels."""

    name: ClassVar[str] = "rebalance-products"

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
