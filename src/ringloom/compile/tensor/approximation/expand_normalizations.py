"""Writes each normalisation as sums, products and one inverse square root."""

import math

from ringloom.compile.tensor.emitter import Emitter, Traced
from ringloom.ir.dialects.tensor import NormalizeOp
from ringloom.pipeline import Compilation, Rewriter


def expand_normalizations(compilation: Compilation, rewriter: Rewriter) -> None:
    """The root is taken of the short tensor of mean squares, before that is broadcast."""
    for op in [op for op in compilation.program.walk() if isinstance(op, NormalizeOp)]:
        x, axes = Traced(Emitter.before(op, compilation.material_bindings), op.operands[0]), op.get("axes")
        x = x - x.mean(axes, keepdim=True) if op.get("centre") else x
        scale = ((x * x).mean(axes, keepdim=True) + op.get("epsilon")) ** -0.5
        bound = math.sqrt(math.prod(x.shape[axis] for axis in axes))
        rewriter.replace(op, (x * scale).within(-bound, bound).value, scale.value)
