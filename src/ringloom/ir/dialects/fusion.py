"""Regions of `rns` and `ntt` operations that run jointly, in one native call."""

from collections.abc import Iterator

from xdsl.ir import Operation
from xdsl.traits import IsolatedFromAbove, IsTerminator

from ringloom.ir.dialects import ntt, rns
from ringloom.ir.dialects.core import is_pinned
from ringloom.ir.operations import Op, define_operation, specs_among

# The fusible operations that mix words or limbs, and so cost the most.
CONVERSIONS = (rns.Extend, rns.Divide, ntt.Forward, ntt.Inverse)
_FUSIBLE = frozenset(spec.name for spec in (*rns.OPERATION_SPECS, *ntt.OPERATION_SPECS))


def is_fusible(op: Operation) -> bool:
    return op.name in _FUSIBLE and not is_pinned(op)


def _check_region(op: Operation) -> Iterator[str]:
    if len(op.regions) != 1 or len(op.regions[0].blocks) != 1 or not isinstance(op.regions[0].block.last_op, Yield):
        yield "it needs one block that ends in ringloom.fusion.yield"
        return
    block = op.regions[0].block
    *body, end = block.ops
    if len(block.args) != len(op.operands) or len(end.operands) != len(op.results):
        yield "its block must take its operands and yield its results"
    for inner in body:
        if isinstance(inner, Op) and is_fusible(inner):
            yield from (f"{inner.name}: {problem}" for problem in inner.spec.problems(inner))
        else:
            yield f"{inner.name} cannot be fused"


Region = define_operation(
    "ringloom.fusion.region",
    "any* -> any+",
    "What its block yields for the operands. No other value of the block outlives the call.",
    check=_check_region,
    traits=(IsolatedFromAbove(),),
)
Yield = define_operation("ringloom.fusion.yield", "any+ ->", "The results of the region.", traits=(IsTerminator(),))

OPERATION_SPECS = specs_among(globals())
