"""Writes each normalisation as sums, products and inverse square roots."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.analysis.runs import SURVEY_WORK, CalibrationRuns
from ringloom.compile.tensor.emitter import Emitter, Traced
from ringloom.compile.tensor.maps.constructors import diagonal_map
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
# A position stands out if its variance is this many times the median on every sample.
_OUTLYING = 4.0
# Scaling such positions takes a level, which a range that is this many times narrower makes up for.
_WORTH_A_LEVEL = 16.0


class _Seen(NamedTuple):
    """What the samples say of a normalisation. `sizes` divide the variances of the positions that always stand out."""

    is_wide: bool = False
    is_near_zero: bool = False
    sizes: Tensor | float = 1.0


def expand_normalizations(compilation: Compilation, rewriter: Rewriter) -> None:
    """The root is taken of the short tensor of mean squares v, before that is broadcast.

    Where v spans a wide range, a rough root r comes first, and the root of v · r², which is near 1, corrects it.
    Where the mean is small, v is the mean square less the square of the mean, so that neither waits for the other.
    A single vector gains nothing from that, as its sums take no level.
    """
    ops = [op for op in compilation.program.walk() if isinstance(op, NormalizeOp)]
    seen = _survey(compilation, ops) if ops else {}
    for op in ops:
        x = Traced(Emitter.before(op, compilation.material_bindings), op.operands[0])
        axes, (is_wide, is_near_zero, sizes) = op.get("axes"), seen.get(op, _Seen())
        length = math.prod(x.shape[axis] for axis in axes)
        if op.get("centre") and is_near_zero and math.prod(x.shape) > length:
            mean = x.mean(axes, keepdim=True)
            variance = ((x * x).mean(axes, keepdim=True) - mean * mean).within(0, torch.finfo(torch.float32).max)
            x = x - mean
        else:
            x = x - x.mean(axes, keepdim=True) if op.get("centre") else x
            variance = (x * x).mean(axes, keepdim=True)
        variance = (variance + op.get("epsilon")) / sizes
        if not is_wide:
            scale = variance**-0.5
        else:
            scale = variance.apply("power", -0.5, relative=ROUGH_FIT)
            scale = scale * (variance * scale * scale).roughly(ROUGH) ** -0.5
        if isinstance(sizes, Tensor):
            # As a map it runs here, while x waits for the root. As a factor it would move into the next weights.
            x = x.linear(diagonal_map(x.shape, sizes**-0.5))
        bound = math.sqrt(length)
        rewriter.replace(op, (x * scale).within(-bound, bound).value, (scale * sizes**-0.5).value)


def _survey(compilation: Compilation, ops: Sequence[Operation]) -> dict[Operation, _Seen]:
    runs = CalibrationRuns(compilation)
    seen: dict[Operation, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def record(op: Operation, x: Tensor) -> list[Tensor]:
        _, factor = results = runs.evaluator.function_of(op)(x)
        mean = x.mean([1 + axis for axis in get_attribute(op, "axes")], keepdim=True)
        seen[op].append((factor**-2, (mean * factor).abs().max()))
        return results

    for numbers in () if runs.request.proven else runs.pieces(SURVEY_WORK, fewest=_FEWEST):
        runs.run(numbers, functions={op: partial(record, op) for op in ops})
    found = {}
    for op, parts in seen.items():
        variances, means = torch.cat([each for each, _ in parts]), torch.stack([each for _, each in parts])
        # The first axis may hold independent rows, which have to be treated alike.
        least = variances.flatten(0, 1).amin(0)[None] / variances.median()
        sizes = least.where(least > _OUTLYING, 1.0)
        is_narrower = len(variances) >= _FEWEST and _ratio(variances) > _WORTH_A_LEVEL * _ratio(variances / sizes)
        is_wide = _ratio(variances / sizes if is_narrower else variances) > _WIDE_RATIO
        is_near_zero = bool(means.max() <= _SMALL_MEAN) and not runs.is_undersampled
        found[op] = _Seen(is_wide, is_near_zero, sizes if is_narrower else 1.0)
    return found


def _ratio(values: Tensor) -> float:
    return (values.max() / values.min()).item()
