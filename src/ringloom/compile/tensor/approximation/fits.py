"""Approximations of a formula on an interval: one Chebyshev series, or a line plus step functions."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ringloom.compile.tensor import chebyshev
from ringloom.compile.tensor.approximation.sign import (
    DECIDED,
    SignStage,
    steepening_stages,
    step_stages,
    watched_stages,
)
from ringloom.compile.tensor.chebyshev import Series
from ringloom.compile.tensor.emitter import Traced
from ringloom.compile.tensor.formula import Formula
from ringloom.support.bits import ceil_log2

# A deeper series takes too many products: this depth is degree 2047.
MAX_DEPTH = 11
SMALLEST_GAP = 2.0**-32
"""As a share of the interval's radius. Below it, float64 no longer finds the stages of a step."""
# Rounding must not put the end of a gap past its jump. The margin of the first stage covers the difference.
_SHORT_OF_TIE = 0.999
CHAINS = {9: (31, 31), 10: (31, 63), 11: (15, 15, 31)}
"""For the depth of a series, the degrees of a chain that follows a kink as closely in a third of the products."""
# The gaps for which a chain's first stages are tried, over the reciprocal of its whole degree.
_CHAIN_GAPS = (11, 16, 23)
# A line and a formula are compared at this many points.
_POINTS = 2049


class Break(NamedTuple):
    """The term (jump + slope · (x − at)) · step(x − at). For a jump, nothing is promised within `gap` of `at`."""

    at: float
    jump: float
    slope: float
    gap: float
    stages: tuple[SignStage, ...] = ()


@dataclass(frozen=True, eq=False)
class Fit:
    """A Chebyshev series on [low, high], plus a term for each break."""

    low: float
    high: float
    coefficients: Tensor
    breaks: tuple[Break, ...] = ()

    @property
    def depth(self) -> int:
        chains = [sum(_depth(stage.coefficients) for stage in each.stages) + (each.slope != 0) for each in self.breaks]
        return max([_depth(self.coefficients) if len(self.coefficients) > 2 else 0, *chains])

    def __str__(self) -> str:
        series = [stage.coefficients for stage in self.breaks[0].stages] if self.breaks else [self.coefficients]
        return f"degree {' then '.join(str(len(each) - 1) for each in series)} on [{self.low:.4g}, {self.high:.4g}]"

    @cached_property
    def _series(self) -> list[list[Series]]:
        return [
            [Series(self.coefficients)],
            *([Series(stage.coefficients) for stage in each.stages] for each in self.breaks),
        ]

    def __call__(self, x: Tensor) -> Tensor:
        result = self._series[0][0]((x - (self.low + self.high) / 2) * (2 / (self.high - self.low)))
        for each, stages in zip(self.breaks, self._series[1:], strict=True):
            step = (x - each.at) / _radius(each, self.low, self.high)
            for stage in stages:
                step = stage(step)
            result = result + step * (each.jump + each.slope * (x - each.at))
        return result

    def hides_overruns(self, formula: Formula, least: float, most: float) -> bool:
        """Whether an operand in [least, most] could give a wrong result that the guard would not notice.

        The guard watches the operands of series. A line or a step has none that leaves its interval, and may still
        depart from the formula outside [low, high].
        """
        if len(self.coefficients) > 2:
            return False
        for each in self.breaks:
            radius = _radius(each, self.low, self.high)
            least, most = max(least, each.at - radius), min(most, each.at + radius)
        inside = on_nodes(self.low, self.high, _POINTS)
        wider = torch.linspace(math.asinh(least), math.asinh(most), _POINTS, dtype=torch.float64).sinh()
        errors = [(self(x) - formula(x))[~self.in_gap(x)].abs() for x in (inside, wider)]
        # Far out, the rounding of a line's own values counts.
        allowed = 2 * errors[0].max() + 1e-9 * formula(wider)[~self.in_gap(wider)].abs()
        return not bool((errors[1] <= allowed).all())

    def emit(self, x: Traced, watched: bool = False, flags: bool = False, trimmed: bool = False) -> Traced:
        """The same function as operations. If `watched`, even a line is a series, whose operand the guard sees.

        With `flags`, the guard sees whether each jump is decided. A `trimmed` series leaves out a part of its
        operand's proven range.
        """
        first, second, *rest = [*self.coefficients.tolist(), 0.0][: max(2, len(self.coefficients))]
        terms, is_series = [], watched or bool(rest)
        if is_series or second or not self.breaks:
            unit = (x - (self.low + self.high) / 2) * (2 / (self.high - self.low))
            series = self.coefficients.new_tensor([first, second, *rest])
            terms.append(unit.polynomial(series, trimmed=trimmed or None) if is_series else unit * second)
        for each in self.breaks:
            shifted = x - each.at
            step = shifted / _radius(each, self.low, self.high)
            for stage in each.stages:
                decided = DECIDED if flags and each.jump and stage is each.stages[-1] else None
                step = step.polynomial(stage.coefficients, margin=stage.margin, decided=decided)
            terms.append(step * (shifted * each.slope + each.jump if each.slope else each.jump))
        return sum(terms[1:], terms[0]) + (0.0 if is_series else first)

    def in_gap(self, x: Tensor) -> Tensor:
        """Which elements lie too near a jump to be decided."""
        near = torch.zeros_like(x, dtype=torch.bool)
        for each in self.breaks:
            near |= (x - each.at).abs() < each.gap * (1 - 1e-6)
        return near

    def is_undecided(self, x: Tensor) -> Tensor:
        """As `in_gap`, but without a tie, which lies just inside the end of a gap and is decided."""
        ties = (((x - each.at).abs() / each.gap - _SHORT_OF_TIE).abs() < 1e-5 for each in self.breaks if each.gap)
        return self.in_gap(x) & ~reduce(torch.logical_or, ties, torch.zeros_like(x, dtype=torch.bool))


def _depth(coefficients: Tensor) -> int:
    return ceil_log2(len(coefficients))


def _radius(each: Break, low: float, high: float) -> float:
    return max(each.at - low, high - each.at)


def on_nodes(low: float, high: float, count: int) -> Tensor:
    return chebyshev.nodes(count) * ((high - low) / 2) + (high + low) / 2


def series_fit(low: float, high: float, coefficients: Tensor) -> Fit:
    """A fit without the coefficients that are zero but for rounding, so that an odd or even function costs less."""
    kept = coefficients.abs() > 1e-12 * coefficients.abs().max()
    length = int(kept.nonzero().max()) + 1 if kept.any() else 1
    return Fit(low, high, (coefficients * kept)[:length])


def broken_line(formula: Formula, low: float, high: float, gap: float) -> Fit | None:
    """The formula as a line plus breaks, still without stages, if it is linear between its corners.

    `gap` is left out around a jump of which the formula itself promises no other.
    """
    corners = formula.corners(low, high)
    if not corners or any(len(corner.sides) > 1 for corner in corners):
        return None
    lines = []
    size = formula(on_nodes(low, high, 64)).abs().max().item()
    for start, end in itertools.pairwise([low, *(corner.at for corner in corners), high]):
        x = torch.linspace(start, end, 35, dtype=torch.float64)[1:-1]
        y = formula(x)
        slope = ((y[-1] - y[0]) / (x[-1] - x[0])).item()
        if not (y - y[0] - slope * (x - x[0])).abs().max() <= 1e-10 * size:
            return None
        lines.append((slope, y[0].item() - slope * x[0].item()))
    breaks = []
    for corner, (before, after) in zip(corners, itertools.pairwise(lines), strict=True):
        slope = after[0] - before[0]
        jump = slope * corner.at + after[1] - before[1]
        slope, jump = slope * (abs(slope) * (high - low) > 1e-9 * size), jump * (abs(jump) > 1e-9 * size)
        if jump and corner.sides and not corner.gap:
            # Real data is full of ties, such as zeros under x > 0. So the gap lies on one side, and ends at the tie.
            shift = sum(corner.sides) * gap / 2 * _SHORT_OF_TIE
            breaks.append(Break(corner.at + shift, jump + slope * shift, slope, gap / 2))
        elif slope or jump:
            breaks.append(Break(corner.at, jump, slope, (corner.gap or gap) if jump else 0.0))
    slope, offset = lines[0]
    line = torch.tensor([offset + slope * (low + high) / 2, slope * (high - low) / 2], dtype=torch.float64)
    return Fit(low, high, line, tuple(breaks))


def has_jumps(formula: Formula, low: float, high: float) -> bool:
    corners = formula.corners(low, high)
    # Between the jumps on its two sides, a tie has a value of its own, as that of `sign` has.
    if any(len(corner.sides) > 1 for corner in corners):
        return True
    at = torch.tensor([corner.at for corner in corners], dtype=torch.float64)
    rise = formula(at + 1e-11 * (high - low)) - formula(at - 1e-11 * (high - low))
    return bool((rise.abs() > 1e-4 * formula(on_nodes(low, high, 64)).abs().max()).any())


def series_depths(line: Fit | None) -> range:
    """The depths at which a single series is worth trying."""
    return range(0) if line is not None and any(each.jump for each in line.breaks) else range(1, MAX_DEPTH + 1)


def step_fits(line: Fit, flags: bool = False) -> Iterator[Fit]:
    """Ever closer fits of a broken line. A kink's error is at most its slope times the gap, which shrinks with it.

    With `flags`, the guard can tell from the stages of a jump whether it is decided.
    """
    for bits in range(4 if any(each.jump for each in line.breaks) else 11, 27):
        breaks = []
        for each in line.breaks:
            radius = _radius(each, line.low, line.high)
            gap = each.gap / radius if each.jump else 8 * 2.0**-bits
            stages = (watched_stages if flags and each.jump else step_stages)(min(gap, 0.5), 2.0**-bits)
            breaks.append(each._replace(stages=stages))
        yield Fit(line.low, line.high, line.coefficients, tuple(breaks))


def is_one_kink(line: Fit | None) -> bool:
    return line is not None and len(line.breaks) == 1 and not line.breaks[0].jump


def chain_fits(line: Fit, degrees: tuple[int, ...], weights: Tensor) -> Iterator[Fit]:
    """Fits of a line with one kink. The last stage is a least-squares one, for these weights on the nodes."""
    (kink,), roots = line.breaks, weights.sqrt()
    x = (on_nodes(line.low, line.high, len(weights)) - kink.at) / (radius := _radius(kink, line.low, line.high))
    for gap in _CHAIN_GAPS:
        stages, y = steepening_stages(degrees[:-1], gap / math.prod(degrees)), x
        for stage in stages:
            y = Series(stage.coefficients)(y)
        odd = (y.acos()[:, None] * torch.arange(1, degrees[-1] + 1, 2)).cos()
        columns = torch.cat([odd * x[:, None], torch.ones_like(x)[:, None]], 1) * roots[:, None]
        solution = torch.linalg.solve(columns.T @ columns, columns.T @ (x.abs() / 2 * roots))
        last = x.new_zeros(degrees[-1] + 1)
        last[0], last[1::2] = 0.5, solution[:-1]
        offset = x.new_tensor([kink.slope * radius * solution[-1], 0.0])
        yield Fit(line.low, line.high, line.coefficients + offset, (kink._replace(stages=(*stages, SignStage(last))),))


def needed_depth(formula: Formula, low: float, high: float, accuracy: float) -> float:
    """About the depth of a fit within `accuracy` of the formula's size: a quick measure, for comparing formulas."""
    if has_jumps(formula, low, high):
        return math.inf if broken_line(formula, low, high, 0.0) is None else 2 * MAX_DEPTH
    count = 4 << MAX_DEPTH
    values = formula(on_nodes(low, high, count))
    if not values.isfinite().all():
        return math.inf
    coefficients = 2 * chebyshev.moments(values, count // 2)
    tail = coefficients.abs().flip(0).cumsum(0).flip(0)
    for depth in range(1, MAX_DEPTH + 1):
        if tail[1 << depth] <= accuracy * values.abs().max():
            return depth
    return math.inf if broken_line(formula, low, high, 0.0) is None else 2 * MAX_DEPTH
