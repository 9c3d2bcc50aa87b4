"""The *gap* of each comparison of floats: how near its operands may be before polynomials cannot tell them apart.

It is the tolerance times the operands' median distance on the samples, ties left out. The largest distance would not
do: one outlier would put all the ordinary values in the gap. Under `ranges` alone, the range stands for that distance.
A row is flagged if any of its comparisons ends in the gap, so many comparisons in a row share that chance.
"""

import math
from collections.abc import Mapping

from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.analysis.bounds import Domain, Ranges
from ringloom.compile.analysis.runs import SURVEY_WORK, CalibrationRuns, by_rows
from ringloom.compile.tensor.emitter import formula_of
from ringloom.ir import get_attribute

# An element of an operand has a median of its own if the samples give it this many distances.
_ENOUGH_DISTANCES = 64
# A distance below this share of the largest is what rounding leaves of a tie.
_TIE = 1e-12
# Up to this many comparisons in a row keep their whole gaps.
_UNSHARED = 2
# No gap is narrowed beyond need to below this share of its interval, as each halving takes a level and a bit.
_NARROWEST = 2.0**-22


def compares_floats(op: Operation) -> bool:
    """Whether a function has a step whose operand may come arbitrarily near to zero."""
    return any(step.name == "step" and not step.parameter for step in formula_of(op).steps)


def is_of_order(op: Operation) -> bool:
    """Whether a step compares the pairs of an order operation, which takes an undecided pair for a tie."""
    return "gap" in op.attributes


def is_flagging(op: Operation, runs: CalibrationRuns) -> bool:
    """Whether the guard flags a row for which this function's step ends between its two sides."""
    return runs.request.guard and compares_floats(op) and not is_of_order(op)


def gaps_of(ranges: Ranges, domains: Mapping[Operation, Domain]) -> dict[Operation, float]:
    """The gap of each function, in the units of its operand."""
    runs, tolerance = ranges.runs, ranges.runs.request.tolerance
    distances = {
        op: min(ranges.peak(op.operands[0]) or 1.0, high - low) * get_attribute(op, "gap", 1.0)
        for op, (low, high, _) in domains.items()
    }
    operands, rows = _operands(runs, list(filter(compares_floats, domains)))
    medians: dict[object, float] = {}
    for op, x in () if runs.request.proven else operands.items():
        # The later rounds of a tournament keep the gap of the first, which compares the values as they were given.
        if (tournament := get_attribute(op, "tournament", op)) not in medians:
            medians[tournament] = min(map(_median, formula_of(op).distances(x, *domains[op][:2])), default=math.inf)
        distances[op] = min(distances[op], medians[tournament])
    gaps = {op: tolerance * distance for op, distance in distances.items()}
    flagging = [op for op in operands if not is_of_order(op)]
    sharers = sum(operands[op].numel() for op in flagging) / rows / _UNSHARED
    return gaps | {op: narrowed(gaps[op], sharers, domains[op]) for op in flagging}


def narrowed(gap: float, factor: float, domain: Domain) -> float:
    return min(gap, max(gap / factor, _NARROWEST * (domain.high - domain.low)))


def _operands(runs: CalibrationRuns, steps: list[Operation]) -> tuple[dict[Operation, Tensor], int]:
    """Each step's operand on the samples, as [observations, elements], and the number of rows that gave those."""
    rows = runs.signature.row_count
    # A copy, as the samples that a survey has picked out are not typical.
    pieces = list(runs.on(runs.samples).pieces(SURVEY_WORK)) if steps else []
    found = runs.observe(pieces, {op.operands[0] for op in steps}, lambda x: by_rows(x, rows))
    operands = {op: found[op.operands[0]] for op in steps if op.operands[0] in found}
    return operands, max(rows * sum(map(len, pieces)), 1)


def _median(distances: Tensor) -> float:
    """That of all the elements together, or that of one element if it is less."""
    is_apart = distances > _TIE * distances.max()
    if not is_apart.any():
        return math.inf
    columns = distances.where(is_apart, math.nan)[:, is_apart.sum(0) >= _ENOUGH_DISTANCES]
    return min([distances[is_apart].median().item(), *columns.nanmedian(0).values.tolist()])
