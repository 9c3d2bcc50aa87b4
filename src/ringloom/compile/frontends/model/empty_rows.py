"""Gives PyTorch's shares to the rows of a softmax whose mask keeps nothing, as padding on the left makes them.

With k the number of entries that a row keeps, e = sinc(k) is 1 for an empty row and 0 for any other. The softmax takes
the mask m + e, and a product with 1 − e evens out the scores or clears the shares. That costs a level, so only a
softmax that has such a row on the calibration gets it. In any other, the guard flags the denominator of an empty row.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.frontends.model.observing import observe
from ringloom.compile.ops.operation import aligned
from ringloom.compile.tensor.emitter import Emitter, Traced
from ringloom.ir import get_attribute
from ringloom.ir.locations import source_of
from ringloom.ir.rewriting import replace
from ringloom.pipeline import Compilation
from ringloom.support.errors import PlanningError


class EmptyRow(Enum):
    """The shares of a row that keeps nothing. They are `UNKNOWN` if they depend on rounding, or on several masks."""

    ZERO = auto()
    EVEN = auto()
    UNMASKED = auto()
    UNKNOWN = auto()


def softmax_with_empty_rows(scores: Traced, axis: int, mask: Any, empty: Any, kind: EmptyRow) -> tuple[Traced, Traced]:
    """`empty` is 1 for each row that `mask` hides entirely."""
    shares, logarithm = (scores * (1 - empty) if kind is EmptyRow.EVEN else scores).softmax(axis, mask + empty)
    return (shares * (1 - empty)).within(0, 1) if kind is EmptyRow.ZERO else shares, logarithm


def allow_empty_rows(compilation: Compilation, kinds: Mapping[Operation, EmptyRow], samples: Sequence[Tensor]) -> None:
    """Rewrites each softmax among `kinds` that has an empty row on the samples."""
    ops = [op for op in compilation.program.walk() if op in kinds]
    if not ops or not samples:
        return
    masks = observe(compilation, {op.operands[1] for op in ops}, samples, lambda mask: mask > 0.5)
    for op in [op for op in ops if op.operands[1] in masks]:
        emitter, axis = Emitter.before(op, compilation.material_bindings), get_attribute(op, "axis")
        scores, mask = (Traced(emitter, operand) for operand in op.operands)
        if aligned(masks[mask.value], scores.ndim).any(1 + axis).all():
            continue
        if kinds[op] is EmptyRow.UNKNOWN:
            raise PlanningError(
                f"{source_of(op)}: a calibration input masks a whole row of this softmax, whose shares then depend on "
                "how its low numbers add up or round. Join the masks as Booleans and use masked_fill once, or leave "
                "that input out."
            )
        back = axis - scores.ndim
        if mask.ndim < -back or mask.shape[back] == 1:
            empty = 1 - mask
        else:
            kept = mask.sum([back], keepdim=True)
            empty = kept.apply("sinc") if kept.encrypted else emitter.call("torch.lt", kept.shape, kept, 0.5).double()
        replace(op, [each.value for each in softmax_with_empty_rows(scores, axis, mask, empty, kinds[op])])
