"""Shares the tolerance among a program's functions, so that together they meet it at the least depth.

Each function has candidate fits, of degrees 2^k − 1. A fit is the better of a minimax polynomial and a least-squares
one, weighted by where the samples lie and how much they matter to the results. Comparisons, and kinks past degree 2047,
or in a deep program past 255, use a chain of polynomials for the sign (Lee, Lee, No and Kim 2021).

Gradients give each fit's effect on the results. The search starts low, improves the fits with the largest effect, and
stops when a run of the whole program on up to 1,024 samples meets the bound with a factor of 1.5 to spare. All the
other samples then run, and any that come near the bound join the search. So do unusual inputs on which the fits fail,
and which the guard would let through.

A deep network magnifies errors most on the rare inputs that it is undecided about. So there the factor to spare follows
the tail of the samples' errors, taken as a power law.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.analysis.bounds import Ranges
from ringloom.compile.analysis.depths import path_depths
from ringloom.compile.analysis.margins import far_reach
from ringloom.compile.analysis.runs import CalibrationRuns
from ringloom.compile.analysis.sensitivity import Leeway, group_of, probe
from ringloom.compile.analysis.tolerance import WHOLE_ERROR
from ringloom.compile.analysis.unusual import unusual_samples
from ringloom.compile.tensor.approximation.candidates import Candidate, CandidateFits, near_range
from ringloom.compile.tensor.approximation.doubts import Doubts
from ringloom.compile.tensor.approximation.fits import Fit, on_nodes
from ringloom.compile.tensor.emitter import formula_of
from ringloom.compile.tensor.request import Calibration
from ringloom.compile.tensor.values import shape_of
from ringloom.ir import get_attribute
from ringloom.ir.locations import source_of
from ringloom.support.errors import PlanningError

# Approximation may take this much of the tolerance. Each halving of the rest costs the noise only one bit of scale.
SHARE = 0.85
# A program of many functions needs bootstraps, whose precision costs far more, so it leaves the noise more.
_MANY_FUNCTIONS = 24
_DEEP_SHARE = 0.6
# With so many functions in a row, long series need bootstraps anyway, and a level costs less than their products.
_IN_A_ROW = 4
# The real numbers that one bootstrap restores.
_IN_A_BOOTSTRAP = 2**16
# New inputs meet larger errors than the samples did, by up to this factor.
_UNSEEN = 1.5
# The search runs on at most this many samples, and on fewer if they pass `_WORK` elements. Both bound the build's time.
_SAMPLES = 1024
_WORK = 2**26
# The expected errors only estimate the measured excess, and no fit is ever made shallower again. So a round of the
# search aims to lower them by this power of the excess, and at most by this factor.
_DAMPING = 0.8
_LARGEST_STEP = 8
# When a run on all samples fails, the search takes in this many of the worst.
_ADDED = 3
# So many of the worst stand for all the samples of a deep program, once none of those fails.
_TAIL = 10
# If the fits fail on unusual inputs, a second search takes in this many of the worst.
_UNUSUAL = 32
# Where other fits cannot reach the goal, a fit that is already far below it gets no deeper. For n functions, that is
# below goal / (4n + 60): a 64th of the goal for one, and less than a quarter of it for all of them together.
_NEGLIGIBLE_PER_FUNCTION = 4
_NEGLIGIBLE_BASE = 60


Chosen = tuple[dict[Operation, Fit], list[float]]
"""A fit for each function operation, and the error that they give each result, as a share of what it allows."""


def choose_fits(ranges: Ranges, functions: Sequence[Operation]) -> Chosen:
    """Fits that meet the tolerance on all the typical samples, and on the extreme ones too if any can.

    The results that depend on an element in a comparison's gap leave the calibration of `ranges`.
    """
    runs = ranges.runs
    domains = {op: ranges.domain(op) for op in functions}
    doubts = Doubts.of(ranges, domains)
    extremes = [doubts.leave_out(each.samples) for each in runs.with_extremes()[1:]]
    runs.calibration = Calibration(doubts.typical, runs.calibration.count, *extremes)
    for samples in extremes:
        whole = ~torch.cat([y[:, 0].reshape(len(y), -1) for y in samples.results], 1).isnan().any(1)
        with nullcontext() if runs.signature.is_exact else suppress(PlanningError):
            if whole.any():
                return _choose(ranges, [runs, runs.on(samples.take(whole))], doubts)
    choice = _choose(ranges, [runs], doubts)
    if runs.request.proven or (unusual := unusual_samples(ranges, domains)) is None:
        return choice
    shares = _Judge([runs.on(unusual)], doubts.margins).shares(choice[0])
    if shares.max() <= SHARE:
        return choice
    worst = unusual.take(shares.argsort(descending=True)[:_UNUSUAL])
    runs.calibration = replace(runs.calibration, extremes=doubts.leave_out(worst))
    return _choose(ranges, [runs, runs.on(worst)], doubts)


def _choose(ranges: Ranges, sets: Sequence[CalibrationRuns], doubts: Doubts) -> Chosen:
    """Starts from the cheapest fits that could do, and improves the worst until a run on the samples meets the bound.

    Each next candidate divides the error by about the same factor, so the cheapest way to a given sum of squares has
    each square in proportion to the price of its next levels. A level of a large tensor costs more bootstraps.
    """
    runs, functions = ranges.runs, list(doubts.domains)
    candidates = _candidates(ranges, sets, doubts)
    steps = {op: _first_close(op, candidates[op], ranges) for op in functions}
    is_deep = len(functions) >= _MANY_FUNCTIONS
    allowed, unseen = _DEEP_SHARE if is_deep else SHARE, _UNSEEN
    judge = _Judge(sets, doubts.margins)
    prices = {op: max(math.prod(shape_of(op.operands[0])) / _IN_A_BOOTSTRAP, 1) for op in functions}

    def current() -> dict[Operation, Candidate]:
        return {op: candidate for op in functions if (candidate := candidates[op].candidate(steps[op])) is not None}

    def improve(measure: Callable[[Candidate], float], goal: float) -> bool:
        """Takes closer fits until the root of the sum of squares of that measure is down to `goal`, or none is left."""
        sizes = {op: measure(candidate) for op, candidate in current().items()}
        open_, levels = [op for op in functions if sizes[op] > 0], dict.fromkeys(functions, 1)
        improved = False
        while open_ and math.hypot(*sizes.values()) > goal:
            op = max(open_, key=lambda each: sizes[each] ** 2 / (prices[each] * levels[each]))
            negligible = goal / (_NEGLIGIBLE_PER_FUNCTION * len(sizes) + _NEGLIGIBLE_BASE)
            if (candidate := candidates[op].candidate(steps[op] + 1)) is None or sizes[op] < negligible:
                open_.remove(op)
            elif (more := candidate.fit.depth - current()[op].fit.depth) > levels[op]:
                levels[op] = more
            else:
                steps[op] += 1
                sizes[op], levels[op] = measure(candidate), 1
                improved = True
        return improved

    improve(lambda candidate: candidate.worst.max().item(), allowed)
    improve(attrgetter("error"), 2 * allowed)
    while True:
        chosen = current()
        fits = {op: candidate.fit for op, candidate in chosen.items()}
        measured, overrun = judge(fits)
        parts = torch.stack([candidate.worst for candidate in chosen.values()])
        worst = parts.square().sum(0).sqrt()
        if runs.is_undersampled:
            # Nothing shows that these errors do not add up, or that new inputs do not weigh them more.
            worst = parts.sum(0).minimum(_UNSEEN * worst) * (1.0 if runs.request.proven else _UNSEEN)
        shares = [
            max(_UNSEEN * error, worst[group_of(position)].item()) for position, error in enumerate(measured[:-1])
        ]
        excess = max(*shares, unseen * max(measured), worst[-1].item()) / allowed
        if excess <= 1 and overrun is None:
            if judge.has_the_tail:
                return fits, shares
            scores = judge.other_samples(fits)
            if is_deep and not runs.is_undersampled and max(scores.values(), default=0.0) <= allowed:
                unseen = max(unseen, judge.add_tail(fits, scores) * allowed / SHARE)
            elif not judge.add_worst_samples(scores, max(measured), allowed):
                return fits, shares
            continue
        total = math.hypot(*(candidate.error for candidate in chosen.values()))
        if overrun is not None:
            # The errors before it push an operand out of its interval, where a polynomial explodes.
            before = functions[: functions.index(overrun)] or functions
            before = sorted(before, key=lambda op: -chosen[op].error)
            first = next((op for op in before if candidates[op].candidate(steps[op] + 1) is not None), None)
            near = [op for op in before if first is not None and 4 * chosen[op].error >= chosen[first].error]
            improvable = [op for op in near if candidates[op].candidate(steps[op] + 1) is not None]
            steps |= {op: steps[op] + 1 for op in improvable}
            if improvable:
                continue
        elif improve(attrgetter("error"), total / min(excess**_DAMPING, _LARGEST_STEP)):
            continue
        raise PlanningError(_unreachable(runs, chosen, excess, overrun))


def _first_close(op: Operation, candidates: CandidateFits, ranges: Ranges) -> int:
    """The first candidate within the relative error that a function of a positive operand asks for."""
    bound, (low, high) = get_attribute(op, "relative"), near_range(op, ranges)
    if share := get_attribute(op, "share"):
        bound, low, high = share * ranges.runs.request.tolerance, -math.inf, math.inf
    index = 0
    while bound and (candidate := candidates.candidate(index)) and candidates.candidate(index + 1):
        x = on_nodes(max(candidate.fit.low, low), min(candidate.fit.high, high), 1024)
        if (candidate.fit(x) / formula_of(op)(x) - 1).abs().max() <= bound:
            break
        index += 1
    return index


def _candidates(ranges: Ranges, sets: Sequence[CalibrationRuns], doubts: Doubts) -> dict[Operation, CandidateFits]:
    runs, domains, functions = ranges.runs, doubts.domains, list(doubts.domains)
    allowed = [result.allowed for result in runs.signature.results]
    guards = {op.operands[0]: Leeway(math.inf, *domains[op][:2]) for op in functions[1:]}
    guards |= {op.operands[0]: Leeway(margin, *domains[op][:2]) for op, margin in doubts.margins.items()}
    probes = [probe(each, allowed, guards, functions).influences for each in sets]
    exactness = torch.zeros(max(map(group_of, range(len(allowed)))) + 2, dtype=torch.float64)
    for position, result in enumerate(runs.signature.results):
        if result.is_whole:
            exactness[group_of(position)] = result.allowed.max() / WHOLE_ERROR
    known = {op: [each for found in probes for each in found[op] if each.gradients.any()] for op in functions}
    in_a_row = max(path_depths(runs.block, lambda op: int(op in domains)).values())
    return {op: CandidateFits(op, ranges, doubts, known[op], exactness, in_a_row >= _IN_A_ROW) for op in functions}


_Scores = dict[tuple[int, int], float]
"""Errors by the number of a sample, and the calls that it goes through."""


class _Piece(NamedTuple):
    """Some samples, with the results and the jumps' operands that the exact functions give on them."""

    runs: CalibrationRuns
    numbers: Tensor
    results: list[Tensor]
    operands: dict[Operation, list[Tensor]]


class _Judge:
    """Measures fits on the whole program. A jump takes its exact operand, and inside its gap gives its exact result, as
    the gap would hide all else.
    """

    def __init__(self, sets: Sequence[CalibrationRuns], guarded: Mapping[Operation, float]) -> None:
        self._runs, self._guarded, self.has_the_tail = sets[0], guarded, False
        self._exact: dict[tuple[tuple[int, ...], int], _Piece] = {}
        self._pieces = [self._exactly(each, numbers) for each in sets for numbers in each.pieces(_WORK, _SAMPLES)]

    def _exactly(self, runs: CalibrationRuns, numbers: Tensor, calls: int | None = None) -> _Piece:
        operands: dict[Operation, list[Tensor]] = defaultdict(list)

        def record(op: Operation, x: Tensor) -> Tensor:
            operands[op].append(x)
            return formula_of(op)(x)

        functions = {op: partial(record, op) for op in self._guarded}
        return _Piece(runs, numbers, runs.run(numbers, functions=functions, calls=calls), operands)

    def __call__(self, fits: Mapping[Operation, Fit]) -> tuple[list[float], Operation | None]:
        """The largest error of each result and then of the jumps' operands, and the first function that is overrun."""
        errors, _, overruns = zip(*(self._measure(piece, fits) for piece in self._pieces), strict=True)
        return torch.cat(errors).amax(0).tolist(), next(filter(None, overruns), None)

    def shares(self, fits: Mapping[Operation, Fit]) -> Tensor:
        """The largest error on each of its samples that overruns no fit."""
        measured = (self._measure(piece, fits) for piece in self._pieces)
        return torch.cat([errors.amax(1).where(~outside, 0.0) for errors, outside, _ in measured])

    def other_samples(self, fits: Mapping[Operation, Fit]) -> _Scores:
        """The largest error on each typical sample that the search does not have. An overrun counts as infinite."""
        runs = self._runs
        known = torch.cat([piece.numbers for piece in self._pieces if piece.runs is runs])
        scores: _Scores = {}
        for numbers, calls in runs.every():
            if len(numbers := numbers[~torch.isin(numbers, known)]):
                piece = self._exact.get(key := (tuple(numbers.tolist()), calls)) or self._exactly(runs, numbers, calls)
                if not self._guarded:
                    self._exact[key] = piece
                errors, outside, _ = self._measure(piece, fits)
                shares = errors.amax(1).where(~outside, math.inf)
                scores |= {(n, calls): share for n, share in zip(numbers.tolist(), shares.tolist(), strict=True)}
        return scores

    def add_worst_samples(self, scores: _Scores, worst: float, allowed: float) -> bool:
        """Keeps for the search some samples that are worse than its own `worst`. Says if there were any."""
        # The factor for unseen inputs is there for errors like these, so only a sample that uses it up counts.
        failed = {key: share for key, share in scores.items() if share > worst and share * math.sqrt(_UNSEEN) > allowed}
        self._add(failed, _ADDED)
        return bool(failed)

    def add_tail(self, fits: Mapping[Operation, Fit], scores: _Scores) -> float:
        """Keeps the worst samples for the search, and says how many times worse than any a rare new input may be."""
        own = [self._measure(piece, fits)[0].amax(1) for piece in self._pieces if piece.runs is self._runs]
        errors = torch.cat([*own, torch.tensor(list(scores.values()), dtype=torch.float64)])
        self._add(scores, _TAIL)
        self.has_the_tail = True
        return far_reach(errors) / errors.max().item() if errors.any() else 1.0

    def _add(self, scores: _Scores, count: int) -> None:
        for number, calls in sorted(scores, key=scores.__getitem__, reverse=True)[:count]:
            self._pieces.append(self._exactly(self._runs, torch.tensor([number]), calls))

    def _measure(self, piece: _Piece, fits: Mapping[Operation, Fit]) -> tuple[Tensor, Tensor, Operation | None]:
        """A row of errors for each sample, which samples overrun a fit, and the first function that one overruns."""
        count = len(piece.numbers)
        jumps = torch.zeros(count, dtype=torch.float64)
        overrun = []
        outside = torch.zeros(count, dtype=torch.bool)

        def apply(op: Operation, exact: deque[Tensor], x: Tensor) -> Tensor:
            fit = fits[op]
            if op in self._guarded:
                known = exact.popleft()
                jumps.copy_(jumps.maximum((x - known).abs().reshape(count, -1).amax(1) / self._guarded[op]))
                return _outside_gaps(fit, known, formula_of(op)(known)) + _slopes(fit, known) * (x - known)
            # A series of n terms stays tame for about 1 / n² of its interval beyond each end.
            is_series = len(fit.coefficients) > 2 and not fit.breaks
            room = (fit.high - fit.low) / len(fit.coefficients) ** 2 / 4 if is_series else 0.0
            least, most = x.reshape(count, -1).aminmax(dim=1)
            if fit.depth and (left := ~((fit.low - room <= least) & (most <= fit.high + room))).any():
                overrun.append(op)
                outside.logical_or_(left)
            return fit(x.clamp(fit.low, fit.high) if overrun else x)

        functions = {op: partial(apply, op, deque(piece.operands.get(op, ()))) for op in fits}
        results = piece.runs.run(piece.numbers, functions=functions, calls=piece.results[0].shape[1])
        errors = [
            ((got - exact).abs() / result.allowed).nan_to_num(math.inf).flatten(1).amax(1)
            for got, exact, result in zip(results, piece.results, piece.runs.signature.results, strict=True)
        ]
        return torch.stack([*errors, jumps], 1), outside, overrun[0] if overrun else None


def _outside_gaps(fit: Fit, x: Tensor, exact: Tensor) -> Tensor:
    """The fit where it promises anything. What rounding leaves of a tie lies on its other side, and is no error."""
    fitted, jump = fit(x), min(abs(each.jump) for each in fit.breaks if each.jump)
    is_tie = ~fit.is_undecided(x) & ((fitted - exact).abs() < jump / 2)
    return fitted.where((fit.low <= x) & (x <= fit.high) & (is_tie | ~fit.in_gap(x)), exact)


def _slopes(fit: Fit, x: Tensor) -> Tensor:
    line = 2 * fit.coefficients[1] / (fit.high - fit.low)
    return line + sum(each.slope * (x > each.at) for each in fit.breaks)


def _unreachable(
    runs: CalibrationRuns, chosen: Mapping[Operation, Candidate], excess: float, overrun: Operation | None
) -> str:
    op = overrun or max(chosen, key=lambda each: chosen[each].error)
    request, fit = runs.request, chosen[op].fit
    remedy = (
        "pass calibration, whose ranges are far tighter than proven ones" if request.proven else "narrow its operand"
    )
    if overrun is not None:
        interval = f"[{fit.low:.4g}, {fit.high:.4g}]"
        return f"{source_of(op)}: the errors before {formula_of(op)} push its operand out of {interval}; {remedy}"
    best = f"tolerance={excess * request.tolerance:.2g}"
    if runs.signature.is_exact or any(atol is not None for atol in request.atol):
        best = f"{excess:.2g} times the error that is allowed"
    return (
        f"no polynomials reach the accuracy asked for; the best is about {best}. The largest error is that of "
        f"{formula_of(op)} at {source_of(op)}, with {fit}. {runs.signature.way_to_allow_more} Or {remedy}."
    )
