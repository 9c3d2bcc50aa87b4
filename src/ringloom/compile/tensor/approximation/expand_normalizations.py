"""Writes each normalisation as sums, products and inverse square roots."""

import math
from collections.abc import Sequence

import torch
from xdsl.ir import Operation, SSAValue

from ringloom.compile.analysis.runs import SURVEY_WORK, CalibrationRuns
from ringloom.compile.tensor.emitter import Emitter, Traced
from ringloom.ir.dialects.tensor import NormalizeOp
from ringloom.pipeline import Compilation, Rewriter

ROUGH = 0.5
"""The share by which a sum of squares may be off after a rough normalisation, which a precise one follows."""
ROUGH_FIT = 0.2
"""The share by which that normalisation's own factor may be off, which is then squared."""
# Past this ratio of the largest variance to the least, a bootstrap's noise would drown the least.
_WIDE_RATIO = 128
# That ratio is taken from no fewer samples, whatever they cost.
_FEWEST = 16


def expand_normalizations(compilation: Compilation, rewriter: Rewriter) -> None:
    """The root is taken of the short tensor of mean squares v, before that is broadcast.

    Where v spans a wide range, a rough root r comes first, and the root of v · r², which is near 1, corrects it.
    """
    ops = [op for op in compilation.program.walk() if isinstance(op, NormalizeOp)]
    wide = _wide_factors(compilation, ops) if ops else set()
    for op in ops:
        x = Traced(Emitter.before(op, compilation.material_bindings), op.operands[0])
        axes = op.get("axes")
        x = x - x.mean(axes, keepdim=True) if op.get("centre") else x
        variance = (x * x).mean(axes, keepdim=True) + op.get("epsilon")
        if op.results[1] not in wide:
            scale = variance**-0.5
        else:
            scale = variance.apply("power", -0.5, relative=ROUGH_FIT)
            scale = scale * (variance * scale * scale).roughly(ROUGH) ** -0.5
        bound = math.sqrt(math.prod(x.shape[axis] for axis in axes))
        rewriter.replace(op, (x * scale).within(-bound, bound).value, scale.value)


def _wide_factors(compilation: Compilation, ops: Sequence[Operation]) -> set[SSAValue]:
    runs = CalibrationRuns(compilation)
    pieces = () if runs.request.proven else runs.pieces(SURVEY_WORK, fewest=_FEWEST)
    factors = runs.observe(pieces, {op.results[1] for op in ops}, lambda x: torch.stack(x.aminmax()))
    return {factor for factor, ends in factors.items() if ends.max() > math.sqrt(_WIDE_RATIO) * ends.min()}
