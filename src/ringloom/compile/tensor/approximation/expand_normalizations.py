"""Writes each normalisation as sums, products and inverse square roots."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.analysis.runs import SURVEY_WORK, CalibrationRuns
from ringloom.compile.tensor.emitter import Emitter, Traced
from ringloom.ir import get_attribute
from ringloom.ir.dialects.tensor import NormalizeOp
from ringloom.pipeline import Compilation, Rewriter

ROUGH = 0.5
"""The share by which a sum of squares may be off after a rough normalisation, which a precise one follows."""
ROUGH_FIT = 0.2
"""The share by which that normalisation's own factor may be off, which is then squared."""
# Past this ratio of the largest variance to the least, a bootstrap's noise would drown the least.
_WIDE_RATIO = 128
# A mean of up to so many deviations cancels less than three bits of the mean square.
_SMALL_MEAN = 2.5
# Both are taken from no fewer samples, whatever they cost.
_FEWEST = 16


def expand_normalizations(compilation: Compilation, rewriter: Rewriter) -> None:
    """The root is taken of the short tensor of mean squares v, before that is broadcast.

    Where v spans a wide range, a rough root r comes first, and the root of v · r², which is near 1, corrects it.
    Where the mean is small, v is the mean square less the square of the mean, so that neither waits for the other.
    A single vector gains nothing from that, as its sums take no level.
    """
    ops = [op for op in compilation.program.walk() if isinstance(op, NormalizeOp)]
    wide, near_zero = _survey(compilation, ops) if ops else ((), ())
    for op in ops:
        x = Traced(Emitter.before(op, compilation.material_bindings), op.operands[0])
        axes = op.get("axes")
        length = math.prod(x.shape[axis] for axis in axes)
        if op.get("centre") and op in near_zero and math.prod(x.shape) > length:
            mean = x.mean(axes, keepdim=True)
            variance = ((x * x).mean(axes, keepdim=True) - mean * mean).within(0, torch.finfo(torch.float32).max)
            x = x - mean
        else:
            x = x - x.mean(axes, keepdim=True) if op.get("centre") else x
            variance = (x * x).mean(axes, keepdim=True)
        variance = variance + op.get("epsilon")
        if op not in wide:
            scale = variance**-0.5
        else:
            scale = variance.apply("power", -0.5, relative=ROUGH_FIT)
            scale = scale * (variance * scale * scale).roughly(ROUGH) ** -0.5
        bound = math.sqrt(length)
        rewriter.replace(op, (x * scale).within(-bound, bound).value, scale.value)


def _survey(compilation: Compilation, ops: Sequence[Operation]) -> tuple[set[Operation], set[Operation]]:
    """Those whose variances span a wide range, and those whose means are small beside their deviations."""
    runs = CalibrationRuns(compilation)
    seen: dict[Operation, list[Tensor]] = defaultdict(list)

    def record(op: Operation, x: Tensor) -> list[Tensor]:
        _, factor = results = runs.evaluator.function_of(op)(x)
        mean = x.mean([1 + axis for axis in get_attribute(op, "axes")], keepdim=True)
        seen[op].append(torch.stack([-factor.min(), factor.max(), (mean * factor).abs().max()]))
        return results

    for numbers in () if runs.request.proven else runs.pieces(SURVEY_WORK, fewest=_FEWEST):
        runs.run(numbers, functions={op: partial(record, op) for op in ops})
    ends = {op: torch.stack(parts).amax(0) for op, parts in seen.items()}
    wide = {op for op, (least, most, _) in ends.items() if most > math.sqrt(_WIDE_RATIO) * -least}
    return wide, {op for op, (*_, mean) in ends.items() if mean <= _SMALL_MEAN and not runs.is_undersampled}
