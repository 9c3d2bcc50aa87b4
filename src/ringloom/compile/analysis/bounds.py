"""Joins what the samples show with what intervals prove: each value's bounds, and the interval to fit a function on."""

from typing import NamedTuple

import torch
from xdsl.ir import Operation, SSAValue

from ringloom.compile.analysis.intervals import prove
from ringloom.compile.analysis.margins import far_reach, widen
from ringloom.compile.analysis.runs import CalibrationRuns, survey
from ringloom.compile.tensor.emitter import formula_of
from ringloom.compile.tensor.formula import Formula
from ringloom.compile.tensor.interval import UNBOUNDED
from ringloom.compile.tensor.values import roughness
from ringloom.ir import get_attribute
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import LinearOp
from ringloom.ir.locations import source_of
from ringloom.ir.rewriting import producer
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation
from ringloom.support.errors import PlanningError

# A proven bound is preferred to a statistical one if it is wider by at most this share of the width.
_PROOF_ALLOWANCE = 0.1
# Room on each side of an interval for the errors that reach a function, as a share of the width.
_SLACK = 0.01
# How near a pole an interval may reach, as a share of the distance from the pole to the nearest sample.
_POLE_MARGIN = 0.25
# The largest share of a proven interval's width that may be left out to avoid a pole.
_SLIVER = 1e-4
# A margin ends where the function is this many times as large as on the samples, which costs 8 bits.
_GROWTH = 256
# Proven bounds this far above every sample are no use: CKKS has not the bits to span them.
_USELESS = 2.0**40


class Domain(NamedTuple):
    """The interval on which a function is fitted, and whether it leaves out a proven sliver next to a pole."""

    low: float
    high: float
    trimmed: bool = False


class Ranges:
    """The bounds of a program's values, as it stands when this is made."""

    def __init__(self, compilation: Compilation) -> None:
        self.runs = CalibrationRuns(compilation)
        self.seen = survey(self.runs)
        self.proven = prove(self.runs, compilation.material_bindings, self.seen)
        self._strict = self.runs.request.proven

    def bounds(self, value: SSAValue) -> tuple[float, float]:
        """Proven bounds if the request has only ranges, and else the samples' with a margin."""
        least, most = self.proven[value].extent
        seen = self.seen.get(value)
        if self._strict or seen is None:
            usable = UNBOUNDED / 2 if seen is None or seen.peak < 1e-9 else _USELESS * seen.peak
            if max(-least, most) > usable:
                raise PlanningError(self._unbounded(value, seen is None))
            return (least, most) if seen is None else (min(least, seen.low), max(most, seen.high))
        low, high = widen(seen.lowest, seen.highest)
        if share := roughness(value):
            return min(low, seen.low * (1 - share)), max(high, seen.high * (1 + share))
        allowance = _PROOF_ALLOWANCE * (high - low)
        low, high = least if least >= low - allowance else low, most if most <= high + allowance else high
        return min(low, seen.low), max(high, seen.high)

    def peak(self, value: SSAValue) -> float:
        """The greatest size of a value on the samples."""
        return self.seen[value].peak if value in self.seen else max(map(abs, self.bounds(value)))

    def _unbounded(self, value: SSAValue, unseen: bool) -> str:
        op = producer(value) or value.owner.parent_op()
        assert op is not None
        remedy = "calibrate on inputs that take this branch" if unseen else "pass calibration=typical_inputs as well"
        return f"{source_of(op) or 'the function'}: no useful bound on this value follows from the ranges; {remedy}"

    def _is_input(self, value: SSAValue) -> bool:
        """Whether a value is an input but for constant factors and offsets, so that its bounds are really reached."""
        while isinstance(op := value.owner, semantic.Add | semantic.Multiply) and not is_encrypted(op.operands[1]):
            value = op.operands[0]
        return value.owner is self.runs.block

    def _follows_integers(self, value: SSAValue) -> bool:
        """Whether a value is affine in an input of integers, such as the ids that an embedding compares."""
        while isinstance(op := value.owner, LinearOp | semantic.Add | semantic.Multiply):
            if any(map(is_encrypted, op.operands[1:])):
                return False
            value = op.operands[0]
        pairs = zip(self.runs.block.args, self.runs.signature.arguments, strict=True)
        return any(value is each and not argument.dtype.is_floating_point for each, argument in pairs)

    def domain(self, op: Operation) -> Domain:
        return self.domain_of(formula_of(op), op.operands[0], op)

    def domain_of(self, formula: Formula, value: SSAValue, op: Operation) -> Domain:
        """The value's bounds with some slack, stopping short of where the formula is infinite or undefined."""
        # A test for equality has to hold for every accepted index, whichever of them the samples have.
        is_lookup = any(step.name == "sinc" for step in formula.steps) and self._follows_integers(value)
        ends = list(self.proven[value].extent if is_lookup or get_attribute(op, "whole") else self.bounds(value))
        seen = self.seen.get(value)
        if seen and formula.has_steps and not self._strict:
            # Any overrun of a step is gross, and costs other rows too. Twice the interval takes only one more level.
            reach, (least, most) = far_reach(seen.highest.maximum(-seen.lowest)), self.proven[value].extent
            ends = [min(ends[0], max(-reach, least)), max(ends[1], min(reach, most))]
        inner = (seen.low, seen.high) if seen else ((ends[0] + ends[1]) / 2,) * 2
        width = max(ends[1] - ends[0], 1e-3 * max(map(abs, ends))) or 1.0
        strict = self._strict or seen is None
        if _meets_pole(formula, *(ends if strict else inner)):
            low, high = ends if strict else inner
            raise PlanningError(
                f"{source_of(op)}: {formula} is infinite somewhere in [{low:.4g}, {high:.4g}], which its operand "
                + (
                    "may span by the ranges; narrow them, pass calibration"
                    if strict
                    else "spans in calibration; keep its sign"
                )
                + ", or add a small constant to keep it from zero"
            )
        outer, sliver = list(ends), 0.0 if self._is_input(value) else _SLIVER * width
        slack = _SLACK + get_attribute(op, "spare", 0.0)
        for side, outward in enumerate((-1, 1)):
            end = _reach(formula, inner[side], ends[side], _POLE_MARGIN, 0.0 if strict else _POLE_MARGIN**2)
            if strict:
                outer[side] = _reach(formula, inner[side], ends[side], 0.0)
                end = outer[side] - outward * min(abs(outer[side] - end), sliver)
            else:
                end = _before_explosion(formula, inner, inner[side], end)
            ends[side] = _reach(formula, end, end + outward * slack * width, 0.75, 0.75)
        return Domain(ends[0], ends[1], strict and (ends[0] > outer[0] or ends[1] < outer[1]))


def _meets_pole(formula: Formula, low: float, high: float) -> bool:
    grid = torch.linspace(low, high, 1025, dtype=torch.float64)
    operands = [operand[~operand.isnan()] for kind, operand in formula.singular_operands(grid) if kind == "pole"]
    return any(len(operand) > 0 and operand.min() <= 0 <= operand.max() for operand in operands)


def _before_explosion(formula: Formula, seen: tuple[float, float], start: float, end: float) -> float:
    """Cuts a margin short where the formula far outgrows all that it gave on the samples, as no fit could follow it."""
    size = formula(torch.linspace(*seen, 129, dtype=torch.float64)).abs().nan_to_num().max()
    grid = torch.linspace(start, end, 513, dtype=torch.float64)
    beyond = (formula(grid).abs() > _GROWTH * max(size.item(), 1.0)).nonzero()
    return grid[int(beyond[0])].item() if len(beyond) else end


def _reach(formula: Formula, start: float, end: float, share: float, root_share: float = 0.0) -> float:
    """How far from `start` to `end` each pole's operand keeps `share` of its size, and each root's `root_share`."""
    origin = torch.tensor([start], dtype=torch.float64)
    for _ in range(6):
        grid = torch.linspace(start, end, 513, dtype=torch.float64)
        fine = torch.ones(len(grid), dtype=torch.bool)
        for kind, operand in formula.singular_operands(torch.cat([origin, grid])):
            fine &= operand[1:] >= operand[0] * root_share if kind == "edge" else operand[1:] / operand[0] > share
        if fine.all():
            return end
        first = max(1, int((~fine).int().argmax()))
        start, end = grid[first - 1].item(), grid[first].item()
    return start
