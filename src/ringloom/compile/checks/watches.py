"""Chooses what the guard watches: values v whose power v^(2^k) is small on typical inputs, and 1 or more past a limit.

Even powers are never negative, so a sum of them below 1 proves that every single |v| is below 1. A higher power costs a
level and overflows sooner, so each takes the least at which the many typical elements do not add up to 1.

Watched are the operand of each polynomial, unless earlier limits prove that it stays inside, and each bootstrapped
value that could pass 1.25 times its bound. If that could go so far that the sine folds it back, it is watched before
the bootstrap too. So is the operand u of a comparison's last stage, which is near ±1 unless the comparison is
undecided: there v = 2·(u² − centre), which passes −1 as u nears 0, and stays above −2.

The powers are leaves of the program, so they run at the lowest levels. They are never bootstrapped, as that could fold
a large value onto a small one.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebval
from torch import Tensor
from xdsl.ir import Block, Operation, SSAValue

from ringloom.ckks.bootstrap.noise import REACH
from ringloom.client.validity import EVIDENCE_BLUR
from ringloom.compile.analysis.depths import times_run
from ringloom.compile.analysis.runs import CalibrationRuns
from ringloom.compile.ops.polynomial import coefficients_of
from ringloom.compile.ops.table import meaning_of
from ringloom.compile.tensor.approximation.sign import CLEARED
from ringloom.compile.tensor.emitter import Materials
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.values import extent_of, facts_of, shape_of
from ringloom.ir import get_attribute
from ringloom.ir.dialects import tensor
from ringloom.ir.locations import source_of
from ringloom.ir.rewriting import users
from ringloom.support.errors import PlanningError

# Past this, noise that doubles with every squaring would decide.
_MOST_SQUARINGS = 14
# A row may use up this share of the room between the samples and a limit, and still not be flagged.
_USABLE_MARGIN = 2 / 3
# The limit of the watch on a bootstrap's operand lies far out, so a low power will do.
_MOST_FOLD_SQUARINGS = 3
# How many elements typically come near a limit is measured on as many samples as fit in this work.
_WORK = 2**23
_GRID = 2048
# Decided comparisons leave at most this much evidence in a row, as what they leave depends on their operands.
_DECIDED_EVIDENCE = 2.0**-8
# What that and the server's blur leave of the evidence for all other watches.
_ROOM = 1 - _DECIDED_EVIDENCE - EVIDENCE_BLUR


class Watch(NamedTuple):
    """v = (value − centre) / radius, squared so many times. With `of_square`, the value's square takes its place."""

    value: SSAValue
    centre: float = 0.0
    radius: float = 1.0
    squarings: int = 1
    of_square: bool = False

    @property
    def levels(self) -> int:
        return self.squarings + (self.radius != 1)

    @property
    def largest(self) -> float:
        """|v| on the samples."""
        extent = extent_of(self.value)
        return max(abs(extent.seen_low - self.centre), abs(extent.seen_high - self.centre)) / self.radius


Choices = list[tuple[Watch, ...]]
"""Sets of watches, any one of which covers one risk."""


def _polynomials(block: Block, attribute: str | None = None) -> list[Operation]:
    ops = (op for op in block.walk() if meaning_of(op) is tensor.PolynomialOp)
    return [op for op in ops if attribute is None or get_attribute(op, attribute)]


def needs_guard(block: Block, materials: Materials, request: Request) -> bool:
    """Whether there is anything to watch before the bootstraps are placed.

    Among parties that raises `PlanningError`: their shares are out before a flag shows, with all the noise of the row.
    """
    if not request.guard:
        return False
    steps, risks = _polynomials(block, "decided"), polynomial_risks(block, materials, request)
    if request.parties and steps:
        raise PlanningError(
            f"{source_of(steps[0])}: this comparison of computed floats may end between its sides, and the shares of "
            "parties would be out before the guard could flag that. Compare the inputs themselves or whole numbers, "
            "or open the operands and finish in the clear."
        )
    if request.parties and risks:
        place = source_of(next(users(risks[0][0][0].value)))
        raise PlanningError(
            f"{place}: an accepted input may leave the interval on which this function is fitted, and the shares of "
            "parties would be out before the guard could flag that. Give ranges that prove its interval, with no "
            "calibration, or open its operand and finish in the clear."
        )
    return bool(steps or risks)


def step_watches(block: Block, axes: Mapping[SSAValue, int], rows: int, calls: int) -> list[Watch]:
    """One for each comparison that may end between its sides. The radius ½ takes no level."""
    steps = {op.operands[0]: op for op in _polynomials(block, "decided")}
    in_a_row = calls * sum(
        math.prod(shape_of(x)) / (rows if x in axes else 1) * times_run(op) for x, op in steps.items()
    )
    watches = []
    for x, op in steps.items():
        centre = get_attribute(op, "decided") ** 2 + 0.5
        largest = max(2 * abs(size**2 - centre) for size in CLEARED)
        power = math.log(_DECIDED_EVIDENCE / in_a_row) / math.log(largest)
        watches.append(Watch(x, centre, 0.5, math.ceil(math.log2(power)), of_square=True))
    return watches


def polynomial_risks(block: Block, materials: Materials, request: Request) -> list[Choices]:
    """One for each polynomial whose operand is not proven to stay in [−1, 1] for as long as all earlier ones do."""
    risks: dict[SSAValue, Choices] = {}
    for op in _polynomials(block, "trimmed" if request.proven else None):
        x, extent = op.operands[0], extent_of(op.operands[0])
        ends = [end for end in (extent.proven_low, extent.proven_high) if abs(end) > 1]
        if ends and x not in risks:
            one_sided = [_watches_of_end(op, end, materials) for end in ends]
            each_end = (
                [(a,) for a in one_sided[0]] if len(ends) == 1 else [(a, b) for a in one_sided[0] for b in one_sided[1]]
            )
            risks[x] = [(Watch(x),), *each_end]
    return list(risks.values())


def _watches_of_end(op: Operation, end: float, materials: Materials) -> list[Watch]:
    """For an operand that may go as far as `end`: its distance from the other end, or else the polynomial's value.

    The samples of a reciprocal crowd at the end near its pole, where only its value tells them apart.
    """
    side = math.copysign(1, end)
    watches = [Watch(op.operands[0], -side, 2.0)]
    if abs(end) < 2:
        with np.errstate(all="ignore"):
            beyond = chebval(
                side + (end - side) * np.linspace(0, 1, _GRID) ** 2, coefficients_of(op, materials).numpy()
            )
        if (np.sign(beyond) == np.sign(beyond[0])).all() and beyond[0]:
            watches.append(Watch(op.results[0], 0.0, float(np.abs(beyond).min())))
    return watches


class Exposure(NamedTuple):
    """What the guard needs to know of a value to watch a bootstrap of it.

    The value is planned to stay within ±`bound`, comes to `largest` on the samples, and is proven to stay within
    ±`reach`. The watch of a polynomial may `cover` it. `crowds` are as `_crowds`, times all that share the evidence.
    Beside its squarings a watch takes `overhead` levels: one to scale the value, and perhaps one to sum it by rows.
    """

    bound: float
    reach: float = 0.0
    largest: float = 0.0
    is_covered: bool = False
    crowds: tuple[float, ...] = ()
    overhead: int = 0

    def after(self, levels: int) -> tuple[float, int]:
        """The size from which so many levels flag the result, and the squarings for that: 0 if it needs no watch."""
        if self.is_covered or self.reach <= REACH * self.bound:
            return self.bound, 0
        squarings, excess = _sharpened(
            self.largest / (REACH * self.bound), self.crowds[: max(levels - self.overhead, 1)]
        )
        return REACH * self.bound * max(excess, 1), squarings

    def fold_squarings(self, levels: int) -> int:
        return min(max(levels - self.overhead, 0), _MOST_FOLD_SQUARINGS) if self.crowds else 0

    def before(self, levels: int) -> float:
        """The least radius at which so many levels of powers of the operand flag nothing that the result's pass."""
        if not (squarings := self.fold_squarings(levels)):
            return self.reach
        return min(self.reach, REACH * self.bound * self.crowds[squarings - 1] ** 0.5**squarings)


def fold_radius(bound: float, ratio: Any, limit: float) -> Any:
    """Up to this size of its operand, a bootstrap folds nothing back within ±`limit`. It is 0 if the sine is too flat.

    The sine gives at least `limit` from π/2 times that, up to as far before it has gone half round.
    """
    fold = bound * 2.0 ** (ratio - 1)
    return np.where(math.pi * limit < fold, fold - math.pi / 2 * limit, 0.0)


def exposures_of(
    values: Sequence[SSAValue], runs: CalibrationRuns, axes: Mapping[SSAValue, int], rows: int, sites: int
) -> dict[SSAValue, Exposure]:
    """So many `sites` share the evidence, with two watches each."""
    found, request = {}, runs.request
    for value in values:
        extent, bound = extent_of(value), facts_of(value).magnitude or 1.0
        reach = max(-extent.proven_low, extent.proven_high)
        # Under proven ranges, only a value that was trimmed has an extent.
        is_watched = request.guard and not (request.proven and math.isinf(reach))
        is_covered = tensor.PolynomialOp in map(meaning_of, users(value))
        found[value] = Exposure(bound, reach if is_watched else 0.0, Watch(value).largest, is_covered)
    risky = [Watch(value) for value, each in found.items() if each.reach > REACH * each.bound]
    for watch, crowds in _crowds(risky, runs, axes, rows).items():
        crowds = crowds * 2 * sites * _times(watch.value, request)
        found[watch.value] = found[watch.value]._replace(crowds=tuple(crowds.tolist()), overhead=1)
    return found


def _times(value: SSAValue, request: Request) -> float:
    """How often a watch adds to the evidence, over the room that this has."""
    owner = value.owner if isinstance(value.owner, Operation) else value.owner.first_op
    assert owner is not None
    return times_run(owner) * request.calls / _ROOM


def _sharpened(largest: float, crowds: Sequence[float]) -> tuple[int, float]:
    """The fewest squarings that leave the usable margin unflagged, or all; and how far the limit then has to move."""
    usable = largest + _USABLE_MARGIN * (1 - largest)
    excesses = [usable * crowd**0.5**squarings for squarings, crowd in enumerate(crowds, 1)]
    squarings = next((number for number, excess in enumerate(excesses, 1) if excess <= 1), len(crowds))
    return squarings, excesses[squarings - 1]


def choose_watches(
    risks: Sequence[Choices], runs: CalibrationRuns, axes: Mapping[SSAValue, int], rows: int
) -> list[Watch]:
    """The cheapest cover of each risk."""
    if not risks:
        return []
    options = {watch for choices in risks for watches in choices for watch in watches}
    crowds = _crowds(options, runs, axes, rows)

    def sharpened(watch: Watch, together: int) -> Watch:
        """Each risk has an equal share of the evidence, which so many watches use `together`."""
        times = len(risks) * together * _times(watch.value, runs.request)
        return watch._replace(squarings=_sharpened(watch.largest, (times * crowds[watch]).tolist())[0])

    def price(watches: Sequence[Watch]) -> tuple[bool, int]:
        return any(watch.largest >= 1 for watch in watches), max(watch.levels for watch in watches) + len(watches)

    covers = (([sharpened(watch, len(each)) for watch in each] for each in choices) for choices in risks)
    return [watch for options in covers for watch in min(options, key=price)]


def _crowds(
    watches: Iterable[Watch], runs: CalibrationRuns, axes: Mapping[SSAValue, int], rows: int
) -> dict[Watch, Tensor]:
    """For 1, 2, ... squarings, the largest sum of powers in a row, over the largest single power: at least 1."""
    by_value: dict[SSAValue, list[Watch]] = {}
    for watch in watches:
        by_value.setdefault(watch.value, []).append(watch)
    # Logarithms of the largest |v|, and then of the largest sum of each of its powers.
    logs = {watch: torch.full((1 + _MOST_SQUARINGS,), -math.inf) for each in by_value.values() for watch in each}

    def note(value: SSAValue, x: Tensor) -> Tensor:
        for watch in by_value.get(value, ()):
            by_row = (
                x.movedim(1 + axes[value], 1).reshape(len(x) * rows, -1) if value in axes else x.reshape(len(x), -1)
            )
            v = (by_row - watch.centre).abs().float()
            top = v.max().clamp_min(1e-30)
            v, found = v / top, [top.log()]
            for squarings in range(1, 1 + _MOST_SQUARINGS):
                # Numbers too small for a float's usual form are very slow.
                v = torch.threshold(v, 1e-6, 0.0).square_()
                found.append(v.sum(1).max().log() + 2**squarings * top.log())
            logs[watch] = logs[watch].maximum(torch.stack(found))
        return x

    for numbers in runs.pieces(_WORK) if logs else ():
        runs.run(numbers, note)
    powers = 2.0 ** torch.arange(1, 1 + _MOST_SQUARINGS)
    return {watch: (each[1:] - powers * each[0]).nan_to_num(0, 0, 0).clamp_min(0).exp() for watch, each in logs.items()}
