"""The fits of one function operation, from cheap to close, each with the error that it is expected to cause."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.analysis.bounds import Ranges
from ringloom.compile.analysis.sensitivity import Influence
from ringloom.compile.tensor import chebyshev
from ringloom.compile.tensor.approximation.doubts import Doubts
from ringloom.compile.tensor.approximation.fits import (
    CHAINS,
    Fit,
    chain_fits,
    is_one_kink,
    on_nodes,
    series_depths,
    series_fit,
    step_fits,
)
from ringloom.compile.tensor.approximation.gaps import is_flagging
from ringloom.compile.tensor.emitter import formula_of

# The points at which a fit's error is found: sixteen for each turn of the longest series.
_GRID = 2**15
# The bins of the histogram that says where an operand's values lie.
_BINS = 128
# The weight of the parts of the interval that no sample reaches, relative to the mean weight.
_FLOOR = 0.003
# A sum of many errors is taken to reach this many of its deviations.
_DEVIATIONS = 3.0
# No deeper fit is tried after one that errs by less than this.
_NEGLIGIBLE = 1e-6
# A relative error is bounded on the samples' range, widened by this factor at both ends. Beyond, it counts this much.
_NEAR = 2.0
_OUTSIDE = 0.3


def near_range(op: Operation, ranges: Ranges) -> tuple[float, float]:
    """Where the relative error that a function of a positive operand asks for has to hold."""
    seen = ranges.seen.get(op.operands[0])
    return (seen.low / _NEAR, seen.high * _NEAR) if seen else (-math.inf, math.inf)


class Candidate(NamedTuple):
    """A fit, and its errors in units of what the results allow.

    `typical` is their first-order effect on the samples. `worst` is the effect, on each group of results, of errors
    that the samples may have missed: one element anywhere in the interval, or with few samples, all of them.
    """

    fit: Fit
    typical: float
    worst: Tensor

    @property
    def error(self) -> float:
        return max(self.typical, self.worst.max().item())


class CandidateFits:
    """Makes candidates as they are asked for.

    One that is no better for the results than the one before is skipped, unless the operation asks for an error of its
    own. `exactness` has, for each group of results, the weight of the error that they get if all elements err the same
    way: 0, but for whole numbers, which may never be off by one. With `takes_chains`, a kink has no long series.
    """

    def __init__(
        self,
        op: Operation,
        ranges: Ranges,
        doubts: Doubts,
        influences: Sequence[Influence],
        exactness: Tensor,
        takes_chains: bool,
    ) -> None:
        formula, (low, high, _), line = formula_of(op), doubts.domains[op], doubts.lines[op]
        self._formula, self._low, self._high, self._line = formula, low, high, line
        self._chains = CHAINS if takes_chains and is_one_kink(line) else {}
        self._keeps_all = "relative" in op.attributes or "share" in op.attributes
        self._flags, self._undersampled = is_flagging(op, ranges.runs), ranges.runs.is_undersampled
        self._influences = [(each.operands, formula(each.operands), each.gradients) for each in influences]
        self._grid = on_nodes(low, high, _GRID)
        if line is not None:
            edges = [each.at + side * each.gap for each in line.breaks for side in (-1, 1)]
            self._grid = torch.cat([self._grid, self._grid.new_tensor(edges).clamp(low, high)])
        self._values = formula(self._grid)
        self._exponent = self._relative_exponent()
        # Where no sample shows how much a function matters, it is fitted to a tenth of the tolerance on its own.
        unseen_gain = 10 / (ranges.runs.request.tolerance * (ranges.peak(op.results[0]) or 1.0))
        self._peaks = torch.full_like(exactness, 0.0 if influences else unseen_gain)
        self._norms = self._peaks.clone()
        self._density = torch.zeros(_BINS, dtype=torch.float64)
        for x, y, gradients in self._influences:
            relative = gradients / self._importance(y).float()
            self._peaks = self._peaks.maximum(relative.abs().flatten(1).amax(1))
            self._peaks = self._peaks.maximum(exactness * relative[:, 0].abs().sum(2).amax(1))
            self._norms = self._norms.maximum(torch.linalg.vector_norm(relative, dim=3).flatten(1).amax(1))
            bins = ((2 * x - low - high) / (high - low)).clamp(-1, 1).acos() * (_BINS / math.pi)
            mass = relative.square().sum((0, 1)).double().flatten()
            self._density += torch.bincount(bins.long().clamp_max(_BINS - 1).flatten(), mass, _BINS)
        self._known: list[Candidate] = []
        self._more = self._rough(*near_range(op, ranges)) if "relative" in op.attributes else self._by_depth()

    def candidate(self, index: int) -> Candidate | None:
        """Candidate number `index`, or None past the last. Each is closer than the one before."""
        while len(self._known) <= index:
            candidate = next(self._more, None)
            if candidate is None:
                return None
            if not self._known or self._keeps_all or candidate.error < 0.9 * self._known[-1].error:
                self._known.append(candidate)
        return self._known[index]

    def _importance(self, values: Tensor) -> Tensor:
        return values.abs() ** -self._exponent if self._exponent else torch.ones_like(values)

    def _relative_exponent(self) -> float:
        """An α with |gradient| ∝ |f|^−α. It is near 1 where relative error counts, as for 1/σ in a norm."""
        sizes = self._values.abs()
        # The grid stops short of the ends, where a root may be zero.
        values = torch.cat([self._values, self._formula(self._values.new_tensor([self._low, self._high]))])
        if not self._influences or values.min() <= 0 <= values.max() or sizes.max() < 4 * sizes.min():
            return 0.0
        size = torch.cat([y.abs().flatten() for _, y, _ in self._influences]).log()
        gain = torch.cat([g[:, 1].abs().amax(0).flatten() for *_, g in self._influences]).double().log()
        known = size.isfinite() & gain.isfinite()
        size, gain = size[known], gain[known]
        if len(size) < 2 or size.std() < 1e-3:
            return 0.0
        spread = (size - size.mean()).square().sum()
        slope = -((size - size.mean()) * gain).sum() / spread
        doubt = (gain + slope * size).std() / spread.sqrt()
        # A function that falls to nothing, like exp, is no better for being followed all the way down.
        limit = math.log(1e3) / (sizes.max() / sizes.min()).log().item()
        return min(max((slope - doubt).item(), 0.0), 1.0, limit)

    def _rough(self, low: float, high: float) -> Iterator[Candidate]:
        """The least relative error on [low, high]. A later step undoes it, so the gradients say nothing about it."""
        for depth in series_depths(None):
            x = on_nodes(self._low, self._high, max(2048, 16 << depth))
            values = self._formula(x)
            importance = torch.where((low <= x) & (x <= high), 1.0, _OUTSIDE) / values.abs()
            series = chebyshev.minimax(values, importance, 2**depth - 1)
            yield self._assess(series_fit(self._low, self._high, series))

    def _by_depth(self) -> Iterator[Candidate]:
        for depth in series_depths(self._line):
            degree = 2**depth - 1
            if self._line is not None and depth in self._chains:
                chains = chain_fits(self._line, self._chains[depth], self._weights(16 << depth, degree))
                yield min(map(self._assess, chains), key=lambda each: each.error)
                continue
            values = self._formula(
                on_nodes(self._low, self._high, max(2048, (16 if self._line is None else 64) << depth))
            )
            importance = self._importance(values)
            weights = self._weights(len(values), degree) * importance**2
            candidate = self._assess(
                series_fit(self._low, self._high, chebyshev.least_squares(values, weights, degree))
            )
            # The minimax fit is at most a few times closer, so it is not tried for one that errs 100 times too much.
            if candidate.typical < candidate.error < 100:
                other = self._assess(series_fit(self._low, self._high, chebyshev.minimax(values, importance, degree)))
                candidate = min(candidate, other, key=lambda each: each.error)
            yield candidate
            exact = (candidate.fit(self._grid) - self._values).abs().max() < 1e-8 * self._values.abs().max()
            if exact or candidate.error < _NEGLIGIBLE:
                return
        if self._line is not None and self._line.breaks:
            fits = list(step_fits(self._line, self._flags))
            closest = {fit.depth: fit for fit in fits}
            yield from (self._assess(closest[depth]) for depth in sorted(closest))

    def _weights(self, count: int, degree: int) -> Tensor:
        """Where the samples' errors matter, blurred so that the fit cannot follow single samples."""
        distance = torch.arange(_BINS)[:, None] - torch.arange(_BINS)
        blurred = torch.exp(-0.5 * (distance / (1.0 + _BINS / 8 / (degree + 1))) ** 2).double() @ self._density
        weights = blurred / blurred.mean() + _FLOOR if blurred.mean() > 0 else torch.ones_like(blurred)
        return torch.nn.functional.interpolate(weights[None, None], count, mode="linear")[0, 0]

    def _assess(self, fit: Fit) -> Candidate:
        error = ((fit(self._grid) - self._values) * self._importance(self._values))[~fit.in_gap(self._grid)]
        worst = self._peaks * error.abs().max()
        if self._undersampled:
            worst = worst.maximum(
                self._norms * (_DEVIATIONS * error.square().mean().sqrt()).clamp_max(error.abs().max())
            )
        effects = []
        for x, y, gradients in self._influences:
            errors = fit(x) - y
            effects.append((gradients * (errors * ~fit.in_gap(x) if fit.breaks else errors).float()).sum(3))
        typical = _DEVIATIONS * torch.cat(effects, 2).square().mean(2).max().sqrt().item() if effects else 0.0
        return Candidate(fit, typical, worst)
