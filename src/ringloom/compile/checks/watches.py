"""Chooses what the guard watches: values v whose power v^(2^k) is small on typical inputs, and 1 or more past a limit.

Even powers are never negative, so a sum of them below 1 proves that every single |v| is below 1. A higher power costs a
level and overflows sooner, so each takes the least at which the many typical elements do not add up to 1.

Watched are the operand of each polynomial, unless earlier limits prove that it stays inside, and each bootstrapped
value that could pass 1.25 times its bound. So is the operand u of a comparison's last stage, which is near ±1 unless
the comparison is undecided: there v = 2·(u² − centre), which passes −1 as u nears 0, and stays above −2.

The powers are leaves of the program, so they run at the lowest levels. They are never bootstrapped, as that could fold
a large value onto a small one.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebval
from torch import Tensor
from xdsl.ir import Block, Operation, SSAValue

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
from ringloom.ir.dialects import logical, tensor
from ringloom.ir.locations import source_of
from ringloom.ir.rewriting import users
from ringloom.support.errors import PlanningError

# Past this, noise that doubles with every squaring would decide.
_MOST_SQUARINGS = 14
# A row may use up this share of the room between the samples and a limit, and still not be flagged.
_USABLE_MARGIN = 2 / 3
# A bootstrap's bias grows with the cube of its value, so at this multiple of the bound it is twice the planned one.
_BOOTSTRAP_REACH = 1.25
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


def bootstrap_risks(block: Block) -> list[Choices]:
    """One for each bootstrap of a value that may pass its bound, unless a polynomial's watch covers that."""
    risks: list[Choices] = []
    for op in (op for op in block.walk() if isinstance(op, logical.Bootstrap)):
        extent, reach = extent_of(op.result), _BOOTSTRAP_REACH * (facts_of(op.result).magnitude or 1.0)
        users = (use.operation for value in (op.operands[0], op.result) for use in value.uses)
        if max(-extent.proven_low, extent.proven_high) > reach and tensor.PolynomialOp not in map(meaning_of, users):
            risks.append([(Watch(op.result, 0.0, reach),)])
    return risks


def choose_watches(
    risks: Sequence[Choices], runs: CalibrationRuns, axes: Mapping[SSAValue, int], rows: int, most: int | None = None
) -> list[Watch]:
    """The cheapest cover of each risk. With at `most` so many squarings, a limit moves out as far as it has to."""
    if not risks:
        return []
    options = {watch for choices in risks for watches in choices for watch in watches}
    crowds = _crowds(options, runs, axes, rows)

    def sharpened(watch: Watch, together: int) -> Watch:
        """Each risk has an equal share of the evidence, which so many watches use `together`."""
        owner = watch.value.owner if isinstance(watch.value.owner, Operation) else watch.value.owner.first_op
        assert owner is not None
        times = len(risks) * together * times_run(owner) * runs.request.calls / _ROOM
        usable = watch.largest + _USABLE_MARGIN * (1 - watch.largest)
        for squarings, crowd in enumerate(crowds[watch][:most].tolist(), 1):
            if (excess := usable * (times * crowd) ** 0.5**squarings) <= 1:
                break
        return watch._replace(squarings=squarings, radius=watch.radius * (max(excess, 1) if most else 1))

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

    for numbers in runs.pieces(_WORK):
        runs.run(numbers, note)
    powers = 2.0 ** torch.arange(1, 1 + _MOST_SQUARINGS)
    return {watch: (each[1:] - powers * each[0]).nan_to_num(0, 0, 0).clamp_min(0).exp() for watch, each in logs.items()}
