"""Scales the columns of an operand to one size, where its function commutes with scaling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.analysis.intervals import prove
from ringloom.compile.analysis.runs import CalibrationRuns, survey
from ringloom.compile.tensor.emitter import Emitter, Traced, formula_of
from ringloom.compile.tensor.values import shape_of
from ringloom.ir.dialects.tensor import FunctionOp
from ringloom.pipeline import Compilation, RewritePass, Rewriter

# The elements of one run on samples: 256 MB of float64.
_WORK = 2**25
# With fewer values than this, one column may look smaller than another by chance.
_ENOUGH_VALUES = 16
# A channel's size is so many deviations above the mean of its peaks in so many images.
_DEVIATIONS = 3.0
_IMAGES = 24
# Channels are scaled if one is this many times the median, which saves a level. None counts as less than this share.
_OUTLYING = 2.0
_LEAST_CHANNEL = 0.5
# Any channel can then overrun the interval, which new images would do twice as often without this room at its ends.
_SPARE = 0.05

# f(s · x) from f(x), s and the primitive's parameter.
_RESTORE: dict[str, Callable[[Traced, Tensor, float], Traced]] = {
    "relu": lambda y, scale, _: y * scale,
    "power": lambda y, scale, exponent: y * scale**exponent,
    "log": lambda y, scale, _: y + scale.log(),
    "step": lambda y, scale, _: y,
}


@dataclass(frozen=True)
class EqualizeColumnsPass(RewritePass):
    """Scales the columns of a function's operand to one size, so that one polynomial serves them all.

    It applies where their sizes differ by a factor of more than `spread`, as the variances of a table's columns may.
    The channels of images under a ReLU are scaled wherever a few of them stand out.
    """

    name: ClassVar[str] = "equalize-columns"
    spread: float = 16.0

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        ops = [op for op in compilation.program.walk() if isinstance(op, FunctionOp) and _is_scalable(op)]
        if not ops:
            return
        runs = CalibrationRuns(compilation)
        tables = [op for op in ops if len(shape := shape_of(op.operands[0])) in (1, 2) and shape[-1] > 1]
        scales = self._of_columns(tables, runs) | (channels := _of_channels(ops, runs))
        for op in ops:
            if (scale := scales.get(op)) is None:
                rewriter.kept()
                continue
            formula = formula_of(op)
            x = Traced(Emitter.before(op, compilation.material_bindings), op.operands[0])
            primitive, _, parameter = formula.steps[0]
            # The gap that the report states for a comparison is then that of the largest column.
            scale = scale / scale.max() if primitive == "step" else scale
            demands: dict[str, float] = {name: op.get(name) for name in ("gap", "tournament") if name in op.attributes}
            demands |= {"spare": _SPARE} if op in channels else {}
            rewriter.replace(op, _RESTORE[primitive]((x / scale).apply(formula, **demands), scale, parameter).value)

    def _of_columns(self, ops: Sequence[Operation], runs: CalibrationRuns) -> dict[Operation, Tensor]:
        if not ops:
            return {}
        squares = runs.observe(runs.pieces(_WORK), {op.operands[0] for op in ops}, lambda x: x.square().flatten(0, -2))
        proven = None
        scales = {}
        for op in ops:
            value, shape = op.operands[0], shape_of(op.operands[0])
            if (table := squares.get(value)) is None:
                continue
            sizes = table.mean(0).sqrt()
            if not self._uneven(sizes):
                continue
            if len(table) < _ENOUGH_VALUES or runs.request.proven:
                # A few values differ by chance, so the ranges have to bear the difference out.
                proven = proven or prove(runs, runs.materials, survey(runs, _WORK))
                bounds = proven[value].peaks.expand(shape).reshape(-1, shape[-1]).amax(0)
                if not self._uneven(bounds):
                    continue
                sizes = bounds if runs.request.proven else sizes
            scales[op] = sizes.where(sizes > 1e-15 * sizes.max(), sizes.max())
        return scales

    def _uneven(self, sizes: Tensor) -> bool:
        present = sizes[sizes > 1e-15 * sizes.max()]
        return len(present) > 1 and bool(present.max() > self.spread * present.quantile(0.1, interpolation="lower"))


def _of_channels(ops: Sequence[Operation], runs: CalibrationRuns) -> dict[Operation, Tensor]:
    """For each ReLU on images, how far each channel reaches, where a few outliers would set the range for all.

    Most samples take no part in this, so they show how far a new input passes these sizes.
    """
    ops = [op for op in ops if formula_of(op).steps[0].name == "relu" and len(shape_of(op.operands[0])) == 4]
    rows = runs.signature.row_count
    if not ops or runs.request.proven or len(runs.samples) * rows < 2 * _IMAGES:
        return {}
    numbers = torch.linspace(0, len(runs.samples) - 1, -(-_IMAGES // rows)).long()
    peaks = runs.observe(
        runs.split(numbers), {op.operands[0] for op in ops}, lambda x: x.abs().amax((3, 4)).flatten(0, 1)
    )
    scales = {}
    for op in (op for op in ops if op.operands[0] in peaks):
        sizes = peaks[op.operands[0]].mean(0) + _DEVIATIONS * peaks[op.operands[0]].std(0)
        if sizes.max() > _OUTLYING * sizes.median() > 0:
            scales[op] = (sizes / sizes.median()).clamp_min(_LEAST_CHANNEL)[:, None, None]
    return scales


def _is_scalable(op: Operation) -> bool:
    steps = formula_of(op).steps
    # A step on integers has a fixed gap, which scaling would change.
    return len(steps) == 1 and steps[0].name in _RESTORE and not (steps[0].name == "step" and steps[0].parameter)
