"""Writes each softmax as exponentials, sums and reciprocals whose operands have narrow ranges."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch

from ringloom.compile.tensor.approximation.expand_normalizations import expand_normalizations
from ringloom.compile.tensor.cleanup import remove_dead_operations
from ringloom.compile.tensor.emitter import Emitter, Traced
from ringloom.compile.tensor.ranges.bounds import Ranges
from ringloom.compile.tensor.values import MASKED
from ringloom.errors import PlanningError
from ringloom.ir.dialects.tensor import SoftmaxOp
from ringloom.ir.locations import source_of
from ringloom.pipeline import Compilation, RewritePass, Rewriter

# Each squaring doubles the relative error before it, so scores wider than this leave no precision.
_WIDEST = 1e6


@dataclass(frozen=True)
class ExpandSoftmaxPass(RewritePass):
    """Subtracts the mean, as a maximum would cost far more. Where scores then exceed `reach`, it takes the softmax of
    x / 2^k, and k times squares and normalises it (Cho, Hanrot, Kim, Park and Stehlé 2024).

    It first writes out the normalisations.
    """

    name: ClassVar[str] = "expand-softmax"
    reach: float = 7.0

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        expand_normalizations(compilation, rewriter)
        materials = compilation.material_bindings
        ops = [op for op in compilation.program.walk() if isinstance(op, SoftmaxOp)]
        if not ops:
            return
        parts = []
        for op in ops:
            x, axis = Traced(Emitter.before(op, materials), op.operands[0]), op.get("axis")
            mask = x.emitter.wrap(op.operands[1])
            if isinstance(mask, Traced):
                mean = x.mean([axis], keepdim=True)
                parts.append((x - mean, mean, mask, torch.tensor([0.0, x.shape[axis]])))
                continue
            mask = mask.reshape((1,) * (x.ndim - mask.dim()) + tuple(mask.shape))
            counts = mask.sum(axis, keepdim=True) * (x.shape[axis] // mask.shape[axis])
            mean = (x * (mask / counts)).sum([axis], keepdim=True)
            parts.append((x - mean, mean, mask, counts))
        ranges = Ranges(compilation)
        for op, (x, mean, mask, counts) in zip(ops, parts, strict=True):
            axis, top = op.get("axis"), ranges.bounds(x.value)[1]
            if not top < (_WIDEST if isinstance(mask, Traced) or mask.all() else -MASKED / 2):
                raise PlanningError(
                    f"{source_of(op)}: the scores of this softmax lie up to {top:.3g} above their mean, which is too "
                    "wide. Scale them down, or calibrate; a mask has to be a constant, and not an input"
                )
            squarings = math.ceil(math.log2(max(top / self.reach, 1.0)))
            powers = (x / 2**squarings).apply("exp") * mask
            # By Jensen's inequality the mean of exp is at least exp of the mean, which is 1.
            total = powers.sum([axis], keepdim=True).within(counts.min().item(), torch.finfo(torch.float32).max)
            logarithm = mean + total.apply("log") * 2**squarings
            for left in reversed(range(squarings)):
                powers = (powers / total).within(0, 1) ** 2
                total = powers.sum([axis], keepdim=True).within(1 / counts.max().item(), 1)
                logarithm = logarithm + total.apply("log") * 2**left
            rewriter.replace(op, (powers / total).within(0, 1).value, logarithm.value)
        remove_dead_operations(compilation.program.function().body.block)
