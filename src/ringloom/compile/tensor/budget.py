"""Shares the tolerance among a program's functions, so that together they meet it at the least depth."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.tensor.agreement import leave_out
from ringloom.compile.tensor.emitter import formula_of
from ringloom.compile.tensor.fits import Fit, broken_line
from ringloom.compile.tensor.ladder import Ladder, Rung
from ringloom.compile.tensor.margins import ENOUGH_SAMPLES
from ringloom.compile.tensor.ranges import Domain, Ranges
from ringloom.compile.tensor.request import Calibration
from ringloom.compile.tensor.sensitivity import Guard, group_of, probe
from ringloom.compile.tensor.trials import Trials
from ringloom.errors import PlanningError
from ringloom.ir.locations import source_of

# Approximation may take this much of the tolerance. Each halving of the rest costs the noise only one bit of scale.
SHARE = 0.85
# New inputs meet larger errors than the samples did, by up to this factor.
_UNSEEN = 1.5
# The search runs on so many samples at most, within so many elements, and takes in so many more from each full run.
_WORK, _SAMPLES, _ADDED = 2**26, 1024, 3


@dataclass(frozen=True, eq=False)
class Choice:
    """A fit for each function operation, and the error that they give each result, as a share of what it allows."""

    fits: dict[Operation, Fit]
    shares: list[float]


def choose_fits(ranges: Ranges, functions: Sequence[Operation]) -> Choice:
    """Fits that meet the tolerance on all the typical samples, and on the extreme ones too if any can.

    The results that depend on an element in a comparison's gap leave the calibration of `ranges`.
    """
    trials = ranges.trials
    domains = {op: ranges.domain(op) for op in functions}
    sizes = {op: min(ranges.peak(op.operands[0]) or 1.0, high - low) for op, (low, high, _) in domains.items()}
    lines = {
        op: broken_line(formula_of(op), *domains[op][:2], trials.request.tolerance * sizes[op]) for op in functions
    }
    sets = trials.with_extremes()
    if any(domains[op].trimmed or _gaps(lines[op]) for op in functions):
        doubtful = {op: partial(_is_doubtful, domains[op], lines[op]) for op in functions}
        sets = [each.on(leave_out(each, doubtful)) for each in sets]
        trials.calibration = Calibration(sets[0].samples, trials.calibration.count, *(x.samples for x in sets[1:]))
    for extremes in sets[1:]:
        whole = ~torch.cat([y[:, 0].reshape(len(y), -1) for y in extremes.samples.results], 1).isnan().any(1)
        with suppress(PlanningError):
            if whole.any():
                return _choose(ranges, [trials, trials.on(extremes.samples.take(whole))], domains, lines)
    return _choose(ranges, [trials], domains, lines)


def _gaps(line: Fit | None) -> list[float]:
    return [each.gap for each in line.breaks if each.jump] if line else []


def _is_doubtful(domain: Domain, line: Fit | None, x: Tensor) -> Tensor:
    """In a gap but for an exact tie at its end, or in a sliver next to a pole that the fit leaves out."""
    outside = ((x < domain.low) | (x > domain.high)) & domain.trimmed
    return outside if line is None else outside | line.is_undecided(x)


def _choose(
    ranges: Ranges, sets: Sequence[Trials], domains: Mapping[Operation, Domain], lines: Mapping[Operation, Fit | None]
) -> Choice:
    """Starts from the cheapest fits that could do, and improves the worst until a run on the samples meets the bound.

    Each step of a ladder costs a level and divides the error by about the same factor, so the least depth for a given
    sum of squares has the errors about equal.
    """
    trials, functions = ranges.trials, list(domains)
    guarded = {op: min(gaps) / 4 for op, line in lines.items() if (gaps := _gaps(line))}
    ladders = _ladders(ranges, sets, domains, lines, guarded)
    steps = dict.fromkeys(functions, 0)
    judge = _Judge(sets, guarded)

    def current() -> dict[Operation, Rung]:
        return {op: rung for op in functions if (rung := ladders[op].rung(steps[op])) is not None}

    def improve(measure: str, goal: float) -> bool:
        """Climbs until the root of the sum of squares of that measure is down to `goal`, or no ladder goes higher."""
        sizes = {op: _size(rung, measure) for op, rung in current().items()}
        open_, climbed = [op for op in functions if sizes[op] > 0], False
        while open_ and math.hypot(*sizes.values()) > goal:
            op = max(open_, key=sizes.__getitem__)
            if (rung := ladders[op].rung(steps[op] + 1)) is None or sizes[op] < goal / (4 * len(sizes) + 60):
                open_.remove(op)
            else:
                steps[op], sizes[op], climbed = steps[op] + 1, _size(rung, measure), True
        return climbed

    improve("worst", SHARE)
    improve("error", 2 * SHARE)
    while True:
        rungs = current()
        fits = {op: rung.fit for op, rung in rungs.items()}
        measured, overrun = judge(fits)
        parts = torch.stack([rung.worst for rung in rungs.values()])
        worst = parts.square().sum(0).sqrt()
        if _is_blind(trials):
            # Nothing shows that these errors do not add up, or that new inputs do not weigh them more.
            worst = parts.sum(0).minimum(_UNSEEN * worst) * (1.0 if trials.request.proven else _UNSEEN)
        jumps = math.hypot(*(rungs[op].typical for op in guarded))
        shares = [
            max(_UNSEEN * error + jumps, worst[group_of(position)].item())
            for position, error in enumerate(measured[:-1])
        ]
        excess = max(*shares, _UNSEEN * measured[-1], worst[-1].item()) / SHARE
        if excess <= 1 and overrun is None:
            if judge.add_worst_samples(fits):
                continue
            return Choice(fits, shares)
        total = math.hypot(*(rung.error for rung in rungs.values()))
        if overrun is not None:
            # The errors before it push an operand out of its interval, where a polynomial explodes.
            before = functions[: functions.index(overrun)] or functions
            before = sorted(before, key=lambda op: -rungs[op].error)
            first = next((op for op in before if ladders[op].rung(steps[op] + 1) is not None), None)
            near = [op for op in before if first is not None and 4 * rungs[op].error >= rungs[first].error]
            climbing = [op for op in near if ladders[op].rung(steps[op] + 1) is not None]
            steps |= {op: steps[op] + 1 for op in climbing}
            if climbing:
                continue
        elif improve("error", total / min(excess**0.8, 8)):
            continue
        raise PlanningError(_unreachable(trials, rungs, excess, overrun))


def _is_blind(trials: Trials) -> bool:
    """Whether the samples say little about where in its interval an operand will lie."""
    return trials.request.proven or len(trials.samples) < ENOUGH_SAMPLES


def _size(rung: Rung, measure: str) -> float:
    return rung.error if measure == "error" else rung.worst.max().item()


def _ladders(
    ranges: Ranges,
    sets: Sequence[Trials],
    domains: Mapping[Operation, Domain],
    lines: Mapping[Operation, Fit | None],
    guarded: Mapping[Operation, float],
) -> dict[Operation, Ladder]:
    """`guarded` has, for each function with jumps, the error that its operand may have."""
    trials, functions = ranges.trials, list(domains)
    allowed = [result.allowed for result in trials.signature.results]
    guards = {op.operands[0]: Guard(math.inf, *domains[op][:2]) for op in functions[1:]}
    guards |= {op.operands[0]: Guard(margin, *domains[op][:2]) for op, margin in guarded.items()}
    probes = [probe(each, allowed, guards, functions).influences for each in sets]
    groups = max(map(group_of, range(len(allowed)))) + 2
    ladders = {}
    for op in functions:
        # Where no sample shows how much a function matters, it is fitted to a tenth of the tolerance on its own.
        gain = 10 / (trials.request.tolerance * (ranges.peak(op.results[0]) or 1.0))
        known = [each for influences in probes for each in influences[op] if each.gradients.any()]
        ladders[op] = Ladder(formula_of(op), *domains[op][:2], lines[op], known, groups, _is_blind(trials), gain)
    return ladders


class _Piece(NamedTuple):
    """Some samples, with the results and the jumps' operands that the exact functions give on them."""

    trials: Trials
    numbers: Tensor
    results: list[Tensor]
    operands: dict[Operation, list[Tensor]]


class _Judge:
    """Measures fits on the whole program. A jump keeps its exact result, as its gap would hide all else."""

    def __init__(self, sets: Sequence[Trials], guarded: Mapping[Operation, float]) -> None:
        self._trials, self._guarded = sets[0], guarded
        self._pieces = [self._exactly(each, numbers) for each in sets for numbers in each.pieces(_WORK, _SAMPLES)]

    def _exactly(self, trials: Trials, numbers: Tensor, calls: int | None = None) -> _Piece:
        operands: dict[Operation, list[Tensor]] = defaultdict(list)

        def record(op: Operation, x: Tensor) -> Tensor:
            operands[op].append(x)
            return formula_of(op)(x)

        functions = {op: partial(record, op) for op in self._guarded}
        return _Piece(trials, numbers, trials.run(numbers, functions=functions, calls=calls), operands)

    def __call__(self, fits: Mapping[Operation, Fit]) -> tuple[list[float], Operation | None]:
        """The largest error of each result and then of the jumps' operands, and the first function that is overrun."""
        errors, _, overruns = zip(*(self._measure(piece, fits) for piece in self._pieces), strict=True)
        return torch.cat(errors).amax(0).tolist(), next(filter(None, overruns), None)

    def add_worst_samples(self, fits: Mapping[Operation, Fit]) -> bool:
        """Runs all the other samples, and keeps for the search any that are worse than its own. Says if there were."""
        trials, worst = self._trials, self(fits)[0]
        known = torch.cat([piece.numbers for piece in self._pieces if piece.trials is trials])
        scores: dict[tuple[int, int], float] = {}
        for numbers, calls in trials.every():
            if len(numbers := numbers[~torch.isin(numbers, known)]):
                errors, outside, _ = self._measure(self._exactly(trials, numbers, calls), fits)
                shares = errors.amax(1).where(~outside, math.inf)
                scores |= {(n, calls): share for n, share in zip(numbers.tolist(), shares.tolist(), strict=True)}
        # The factor for unseen inputs is there for errors like these, so only a sample that uses it up counts.
        failed = [key for key, share in scores.items() if share > max(worst) and share * math.sqrt(_UNSEEN) > SHARE]
        for number, calls in sorted(failed, key=scores.__getitem__, reverse=True)[:_ADDED]:
            self._pieces.append(self._exactly(trials, torch.tensor([number]), calls))
        return bool(failed)

    def _measure(self, piece: _Piece, fits: Mapping[Operation, Fit]) -> tuple[Tensor, Tensor, Operation | None]:
        """A row of errors for each sample, which samples overrun a fit, and the first function that one overruns."""
        count = len(piece.numbers)
        jumps, overrun, outside = torch.zeros(count, dtype=torch.float64), [], torch.zeros(count, dtype=torch.bool)

        def apply(op: Operation, exact: deque[Tensor], x: Tensor) -> Tensor:
            fit = fits[op]
            if op in self._guarded:
                jumps.copy_(jumps.maximum((x - exact[0]).abs().reshape(count, -1).amax(1) / self._guarded[op]))
                return formula_of(op)(exact[0]) + _slopes(fit, exact[0]) * (x - exact.popleft())
            room = (
                (fit.high - fit.low) / len(fit.coefficients) ** 2 / 4 * (len(fit.coefficients) > 2 and not fit.breaks)
            )
            least, most = x.reshape(count, -1).aminmax(dim=1)
            if fit.depth and (left := ~((fit.low - room <= least) & (most <= fit.high + room))).any():
                overrun.append(op)
                outside.logical_or_(left)
            return fit(x.clamp(fit.low, fit.high) if overrun else x)

        functions = {op: partial(apply, op, deque(piece.operands.get(op, ()))) for op in fits}
        results = piece.trials.run(piece.numbers, functions=functions, calls=piece.results[0].shape[1])
        errors = [
            ((got - exact).abs() / result.allowed).nan_to_num(math.inf).flatten(1).amax(1)
            for got, exact, result in zip(results, piece.results, piece.trials.signature.results, strict=True)
        ]
        return torch.stack([*errors, jumps], 1), outside, overrun[0] if overrun else None


def _slopes(fit: Fit, x: Tensor) -> Tensor:
    line = 2 * fit.coefficients[1] / (fit.high - fit.low)
    return line + sum(each.slope * (x > each.at) for each in fit.breaks)


def _unreachable(trials: Trials, rungs: Mapping[Operation, Rung], excess: float, overrun: Operation | None) -> str:
    op = overrun or max(rungs, key=lambda each: rungs[each].error)
    request, fit = trials.request, rungs[op].fit
    remedy = (
        "pass calibration, whose ranges are far tighter than proven ones" if request.proven else "narrow its operand"
    )
    if overrun is not None:
        interval = f"[{fit.low:.4g}, {fit.high:.4g}]"
        return f"{source_of(op)}: the errors before {formula_of(op)} push its operand out of {interval}; {remedy}"
    best = f"tolerance={excess * request.tolerance:.2g}"
    best = best if all(atol is None for atol in request.atol) else f"{excess:.2g} times the error asked for"
    return (
        f"no polynomials reach the accuracy asked for; the best is about {best}. The largest error is that of "
        f"{formula_of(op)} at {source_of(op)}, with {fit}. Allow more error, or {remedy}"
    )
