"""Unrolls loops, so that one bootstrap serves several rounds, or none is needed."""

import math
from collections.abc import Callable

from xdsl.dialects import scf
from xdsl.ir import Operation

from ringloom.compile.analysis.depths import depth_per_round
from ringloom.compile.tensor.values import SENSITIVITY
from ringloom.ir import Program, get_attribute, set_attribute
from ringloom.ir.analysis.constants import rounds_of
from ringloom.ir.unrolling import unroll

# A factor that divides the rounds leaves no remainder to emit, and is taken if it is at least this share of the best.
_NEARLY_AS_LARGE = 0.7
# A long loop's body grows by no more than this factor.
_MOST_COPIES = 8


def has_loops(program: Program) -> bool:
    return any(isinstance(op, scf.ForOp) for op in program.walk())


def unroll_to_fill(program: Program, levels_used: Callable[[Operation], int], levels: int | None) -> None:
    """Unrolls each loop that uses up levels until a round takes up to `levels`, or wholly for None."""
    for loop in [op for op in program.module.walk(region_first=True) if isinstance(op, scf.ForOp)]:
        rounds, depth = rounds_of(loop), depth_per_round(loop, levels_used)
        if rounds is None or not depth:
            continue
        most = rounds if levels is None else min(levels // depth, _MOST_COPIES if rounds > 2 * _MOST_COPIES else rounds)
        divisors = (factor for factor in range(most, 0, -1) if rounds % factor == 0)
        factor = divisor if (divisor := next(divisors, 0)) >= _NEARLY_AS_LARGE * most else most
        if factor > 1 or factor == rounds:
            unroll(loop, max(factor, 1), _share_sensitivities)


def _share_sensitivities(op: Operation, share: float) -> None:
    """A sensitivity covers all rounds, so a copy that runs in a `share` of them gets that share of its square."""
    for each in op.walk():
        for name in [name for name in each.attributes if name.startswith(SENSITIVITY)]:
            set_attribute(each, name, get_attribute(each, name) * math.sqrt(share))
