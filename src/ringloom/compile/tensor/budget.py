"""Shares the tolerance among a program's functions, so that together they meet it at the least depth."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from xdsl.ir import Operation, SSAValue

from ringloom.compile.tensor.emitter import formula_of
from ringloom.compile.tensor.fits import Fit, broken_line
from ringloom.compile.tensor.ladder import Ladder, Rung
from ringloom.compile.tensor.margins import ENOUGH_SAMPLES
from ringloom.compile.tensor.ranges import Ranges
from ringloom.compile.tensor.sensitivity import Guard, group_of, probe
from ringloom.compile.tensor.trials import Trials
from ringloom.errors import PlanningError
from ringloom.ir.locations import source_of
from ringloom.ir.types import is_encrypted

# Approximation may take this much of the tolerance. Each halving of the rest costs the noise only one bit of scale.
SHARE = 0.85
# New inputs meet larger errors than the samples did, by up to this factor.
_UNSEEN = 1.5
_WORK, _SAMPLES = 2**26, 1024


@dataclass(frozen=True, eq=False)
class Choice:
    """A fit for each function operation, and the error that they give each result, as a share of what it allows."""

    fits: dict[Operation, Fit]
    shares: list[float]


def allowed_errors(ranges: Ranges) -> list[Tensor]:
    """`atol`, or the tolerance times a result's largest magnitude on the samples, or times 1 if it is all zero."""
    trials = ranges.trials
    assert trials.block.last_op is not None
    values, largest = trials.block.last_op.operands, max(seen.peak for seen in ranges.seen.values())
    bounds = []
    for position, (value, atol) in enumerate(zip(values, trials.request.atol, strict=True)):
        peak = (ranges.seen[value].peaks * trials.signature.results[position].unit).max()
        zero = peak == 0 or (peak < 1e-9 * largest and _is_rounding(trials, position))
        bounds.append(
            atol if atol is not None else trials.request.tolerance * (torch.ones_like(peak) if zero else peak)
        )
    return bounds


def _is_rounding(trials: Trials, position: int) -> bool:
    """Whether a result is only what rounding leaves of zero, as the mean of centred values is."""
    generator, numbers = torch.Generator().manual_seed(0), next(trials.pieces(_WORK, ENOUGH_SAMPLES))

    def round_off(value: SSAValue, tensor: Tensor) -> Tensor:
        return (
            tensor + tensor * torch.randn(tensor.shape, generator=generator) * 1e-13 if is_encrypted(value) else tensor
        )

    exact = trials.run(numbers)[position]
    return bool((trials.run(numbers, round_off)[position] - exact).abs().max() > exact.abs().max())


def choose_fits(ranges: Ranges, functions: Sequence[Operation], allowed: Sequence[Tensor]) -> Choice:
    """Starts from the cheapest fits that could do, and improves the worst until a run on the samples meets the bound.

    Each step of a ladder costs a level and divides the error by about the same factor, so the least depth for a given
    sum of squares has the errors about equal.
    """
    trials = ranges.trials
    ladders, guarded = _ladders(ranges, functions, allowed)
    steps = dict.fromkeys(functions, 0)
    judge = _Judge(trials, allowed, guarded)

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
        measured, overrun = judge({op: rung.fit for op, rung in rungs.items()})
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
            return Choice({op: rung.fit for op, rung in rungs.items()}, shares)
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
    return trials.request.proven or len(trials.request.samples[0]) < ENOUGH_SAMPLES


def _size(rung: Rung, measure: str) -> float:
    return rung.error if measure == "error" else rung.worst.max().item()


def _ladders(
    ranges: Ranges, functions: Sequence[Operation], allowed: Sequence[Tensor]
) -> tuple[dict[Operation, Ladder], dict[Operation, float]]:
    """Each function's ladder, and for those with jumps the error that their operand may have."""
    trials = ranges.trials
    domains = {op: ranges.domain(op)[:2] for op in functions}
    sizes = {op: min(ranges.peak(op.operands[0]) or 1.0, high - low) for op, (low, high) in domains.items()}
    lines = {op: broken_line(formula_of(op), *domains[op], trials.request.tolerance * sizes[op]) for op in functions}
    gaps = {op: [each.gap for each in line.breaks if each.jump] for op, line in lines.items() if line is not None}
    guarded = {op: min(each) / 4 for op, each in gaps.items() if each}
    guards = {op.operands[0]: Guard(math.inf, *domains[op]) for op in functions[1:]}
    guards |= {op.operands[0]: Guard(margin, *domains[op]) for op, margin in guarded.items()}
    influences = probe(trials, allowed, guards, functions).influences
    groups = max(map(group_of, range(len(allowed)))) + 2
    ladders = {}
    for op in functions:
        # Where no sample shows how much a function matters, it is fitted to a tenth of the tolerance on its own.
        gain = 10 / (trials.request.tolerance * (ranges.peak(op.results[0]) or 1.0))
        known = [each for each in influences[op] if each.gradients.any()]
        ladders[op] = Ladder(formula_of(op), *domains[op], lines[op], known, groups, _is_blind(trials), gain)
    return ladders, guarded


class _Judge:
    """Measures fits on the whole program. A jump keeps its exact result, as its gap would hide all else."""

    def __init__(self, trials: Trials, allowed: Sequence[Tensor], guarded: Mapping[Operation, float]) -> None:
        self._trials, self._allowed, self._guarded = trials, allowed, guarded
        self._exact = []
        for numbers in trials.pieces(_WORK, _SAMPLES):
            operands: dict[Operation, list[Tensor]] = defaultdict(list)
            functions = {op: partial(self._record, op, operands[op]) for op in guarded}
            self._exact.append((numbers, trials.run(numbers, functions=functions), operands))

    @staticmethod
    def _record(op: Operation, operands: list[Tensor], x: Tensor) -> Tensor:
        operands.append(x)
        return formula_of(op)(x)

    def __call__(self, fits: Mapping[Operation, Fit]) -> tuple[list[float], Operation | None]:
        """The largest error of each result and then of the jumps' operands, and the first function that is overrun."""
        errors = [0.0] * (len(self._allowed) + 1)
        overrun: list[Operation] = []

        def apply(op: Operation, exact: deque[Tensor], x: Tensor) -> Tensor:
            fit = fits[op]
            if op in self._guarded:
                errors[-1] = max(errors[-1], (x - exact[0]).abs().max().item() / self._guarded[op])
                return formula_of(op)(exact[0]) + _slopes(fit, exact[0]) * (x - exact.popleft())
            room = (
                (fit.high - fit.low) / len(fit.coefficients) ** 2 / 4 * (len(fit.coefficients) > 2 and not fit.breaks)
            )
            if fit.depth and not (fit.low - room <= x.min() and x.max() <= fit.high + room):
                overrun.append(op)
            return fit(x.clamp(fit.low, fit.high) if overrun else x)

        for numbers, exact, operands in self._exact:
            functions = {op: partial(apply, op, deque(operands.get(op, ()))) for op in fits}
            for position, result in enumerate(self._trials.run(numbers, functions=functions)):
                error = ((result - exact[position]).abs() / self._allowed[position]).nan_to_num(math.inf).max().item()
                errors[position] = max(errors[position], error)
        return errors, overrun[0] if overrun else None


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
