"""What no fit promises: an element in a comparison's gap, or in a sliver that is left out next to a pole.

The results that depend on such an element are not compared with the function. Where those are many, the gaps narrow.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.analysis import agreement
from ringloom.compile.analysis.bounds import Domain, Ranges
from ringloom.compile.analysis.runs import CalibrationRuns
from ringloom.compile.tensor.approximation.fits import SMALLEST_GAP, Fit, broken_line
from ringloom.compile.tensor.approximation.gaps import compares_floats, gaps_of, is_of_order, narrowed
from ringloom.compile.tensor.emitter import formula_of
from ringloom.compile.tensor.request import Samples
from ringloom.ir.locations import source_of
from ringloom.support.errors import PlanningError

# While a larger share of some result is in doubt, the gaps narrow by this factor.
_MANY = 1 / 4
_NARROWING = 4
# Each round of a tournament passes on means of near ties, so a value may move by some gaps.
_TOURNAMENT_GAPS = 4


@dataclass(frozen=True, eq=False)
class Doubts:
    runs: CalibrationRuns
    domains: Mapping[Operation, Domain]
    gaps: Mapping[Operation, float]

    @classmethod
    def of(cls, ranges: Ranges, domains: Mapping[Operation, Domain]) -> Self:
        """Raises `PlanningError` if a gap is too narrow for any fit, or if most of a result stays in doubt."""
        doubts = cls(ranges.runs, domains, gaps_of(ranges, domains))
        for op, line in doubts.lines.items():
            _require_decidable(op, domains[op], line)
        anyway = agreement.uncompared(ranges.runs)[0]
        while agreement.uncompared(ranges.runs.on(doubts.typical))[0] > anyway + _MANY * (1 - anyway):
            gaps = {op: narrowed(doubts.gaps[op], _NARROWING, domains[op]) for op in filter(compares_floats, domains)}
            if gaps.items() <= doubts.gaps.items():
                break
            doubts = cls(ranges.runs, domains, {**doubts.gaps, **gaps})
        places = dict.fromkeys(f"{formula_of(op)} at {source_of(op)}" for op in doubts._unsure)
        agreement.require_compared(
            ranges.runs.on(doubts.typical),
            f"There it depends on {', '.join(places)}, with operands too near to each other or to a pole. Compare the "
            "inputs themselves, or finish that step after decrypt.",
        )
        return doubts

    @cached_property
    def lines(self) -> dict[Operation, Fit | None]:
        """Each function as a broken line, if it is one."""
        return {
            op: broken_line(formula_of(op), low, high, self.gaps[op]) for op, (low, high, _) in self.domains.items()
        }

    @cached_property
    def margins(self) -> dict[Operation, float]:
        """For each function with jumps, the error that its operand may have."""
        return {op: min(gaps) / 4 for op, line in self.lines.items() if (gaps := _jumps_of(line))}

    @cached_property
    def typical(self) -> Samples:
        return self.leave_out(self.runs.samples)

    @property
    def _unsure(self) -> list[Operation]:
        return [op for op, domain in self.domains.items() if domain.trimmed or op in self.margins]

    def leave_out(self, samples: Samples) -> Samples:
        """The samples without the results that are in doubt."""
        marks = {op: partial(self._is_doubtful, op) for op in self._unsure if not is_of_order(op)}
        tied = {
            op: self.gaps[op] * (_TOURNAMENT_GAPS if "tournament" in op.attributes else 1)
            for op in filter(is_of_order, self._unsure)
        }
        return agreement.leave_out(self.runs.on(samples), marks, tied) if marks or tied else samples

    def _is_doubtful(self, op: Operation, x: Tensor) -> Tensor:
        (low, high, trimmed), line = self.domains[op], self.lines[op]
        outside = ((x < low) | (x > high)) & trimmed
        return outside if line is None else outside | line.is_undecided(x)


def _jumps_of(line: Fit | None) -> list[float]:
    """Half of the gap of each jump."""
    return [each.gap for each in line.breaks if each.jump] if line else []


def _require_decidable(op: Operation, domain: Domain, line: Fit | None) -> None:
    if (gap := min(_jumps_of(line), default=math.inf)) < SMALLEST_GAP * (domain.high - domain.low):
        raise PlanningError(
            f"{source_of(op)}: this comparison has to tell apart values {2 * gap:.3g} from each other, whose "
            f"difference spans [{domain.low:.4g}, {domain.high:.4g}], and no polynomial is that steep. Compare the "
            "inputs themselves, which is exact, or narrow the operands, as a logarithm does."
        )
