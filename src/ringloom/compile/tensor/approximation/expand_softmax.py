"""Writes each softmax as exponentials, sums and reciprocals whose operands have narrow ranges."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.analysis.bounds import Ranges
from ringloom.compile.analysis.rows import row_axes
from ringloom.compile.analysis.runs import SURVEY_WORK, CalibrationRuns
from ringloom.compile.ops.operation import aligned
from ringloom.compile.tensor.approximation.attention import divide_later, scores_of
from ringloom.compile.tensor.approximation.expand_normalizations import ROUGH, ROUGH_FIT, expand_normalizations
from ringloom.compile.tensor.approximation.shearing import shear_attentions
from ringloom.compile.tensor.cleanup import remove_dead_operations
from ringloom.compile.tensor.emitter import Emitter, Traced
from ringloom.compile.tensor.maps.constructors import compact
from ringloom.compile.tensor.values import MASKED, shape_of
from ringloom.ir import get_attribute
from ringloom.ir.dialects import core
from ringloom.ir.dialects.tensor import SoftmaxOp
from ringloom.ir.locations import source_of
from ringloom.pipeline import Compilation, DecisionRecord, RewritePass, Rewriter
from ringloom.support.errors import PlanningError

# Each squaring doubles the relative error before it, so scores wider than this leave no precision.
_WIDEST = 1e6
# Offsets from the samples are tried with up to this many squarings.
_MOST_SQUARINGS = 6
# A denominator that no later one corrects has to be precise, and so may span only this share of `reach`.
_PRECISE_SHARE = 0.7
# An offset for each row of scores is taken from no fewer samples, whatever they cost.
_FEWEST = 32


class _Shift(NamedTuple):
    """What to subtract from the scores: their mean if `centred`, and an `offset` for each row of them.

    `keys` is what to subtract from the keys whose products they are.
    """

    squarings: int
    centred: bool
    offset: Tensor | None = None
    keys: Tensor | None = None


@dataclass(frozen=True)
class ExpandSoftmaxPass(RewritePass):
    """Writes out each softmax and normalisation as sums, products and functions of one variable.

    A softmax subtracts the mean of its scores or a calibrated offset, as their maximum would cost far more. Where the
    logarithm of the denominator then spans more than `reach`, it takes the softmax of x / 2^k, and k times squares and
    normalises it (Cho, Hanrot, Kim, Park and Stehlé 2024).
    """

    name: ClassVar[str] = "expand-softmax"
    reach: float = 7.0

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        shear_attentions(compilation, rewriter)
        ops = [op for op in compilation.program.walk() if isinstance(op, SoftmaxOp)]
        shifts = self._calibrated(compilation, ops) if ops else {}
        expand_normalizations(compilation, rewriter)
        if not ops:
            return
        materials = compilation.material_bindings
        for op, (*_, keys) in shifts.items():
            if keys is not None and (product := scores_of(op, materials)):
                product.shift_keys(keys, materials)
        scores = {op: Traced(Emitter.before(op, materials), op.operands[0]) for op in ops}
        means = {op: _mean(op, x) for op, x in scores.items() if op not in shifts or shifts[op].centred}
        centred = {op: x - means[op] if op in means else x for op, x in scores.items()}
        ranges = Ranges(compilation) if len(shifts) < len(ops) else None
        for op, x in centred.items():
            if (shift := shifts.get(op)) is None:
                assert ranges is not None
                shift = self._from_bounds(op, x, ranges.bounds(x.value)[1])
            rewriter.decisions.append(DecisionRecord(f"softmax at {source_of(op)}", f"{shift.squarings} squarings"))
            powers, total, logarithm = _expanded(op, x, shift)
            shares = powers if op in shifts and divide_later(op, total**-1) else (powers / total).within(0, 1)
            rewriter.replace(op, shares.value, (logarithm + means.get(op, 0.0)).value)
        remove_dead_operations(compilation.program.function().body.block)

    def _from_bounds(self, op: Operation, x: Traced, top: float) -> _Shift:
        mask = x.emitter.wrap(op.operands[1])
        if not top < (_WIDEST if isinstance(mask, Traced) or mask.all() else -MASKED / 2):
            raise PlanningError(
                f"{source_of(op)}: the scores of this softmax lie up to {top:.3g} above their mean, which is too "
                "wide. Scale them down, or calibrate; give a mask as Booleans or integers"
            )
        return _Shift(math.ceil(math.log2(max(top / self.reach, 1.0))), True)

    def _calibrated(self, compilation: Compilation, ops: Sequence[Operation]) -> dict[Operation, _Shift]:
        """For each softmax of a matrix of scores, the fewest squarings that the samples allow."""
        runs = CalibrationRuns(compilation)
        ops = [op for op in ops if _has_many_rows(op)]
        if not ops or runs.is_undersampled:
            return {}
        logs: dict[Operation, list[Tensor]] = defaultdict(list)
        products = {op: product for op in ops if (product := scores_of(op, runs.materials))}

        def record(op: Operation, x: Tensor, mask: Tensor) -> list[Tensor]:
            axis, kept = 1 + get_attribute(op, "axis"), aligned(mask, x.dim() - 1).expand_as(x) > 0.5
            mean = _mean_in_the_clear(op, x, kept).float()
            scores = x.float().where(kept, -torch.inf)
            halvings = [2.0**-k for k in range(1 + _MOST_SQUARINGS)]
            plain = torch.stack([(scores * each).logsumexp(axis, keepdim=True) for each in halvings])
            logs[op].append(torch.stack([plain, plain - torch.stack([mean * each for each in halvings])]))
            return runs.evaluator.function_of(op)(x, mask)

        pieces, functions = runs.pieces(SURVEY_WORK, fewest=_FEWEST), {op: partial(record, op) for op in ops}
        queries = runs.observe(pieces, {each.queries for each in products.values()}, Tensor.float, functions)
        rows = runs.signature.row_count
        axes = row_axes(compilation.program.function(), runs.materials, runs.signature.rows) if rows > 1 else {}
        found = {}
        for op, parts in logs.items():
            if not (own := torch.cat(parts, 2).double()).isfinite().all():
                place = source_of(op)
                raise PlanningError(f"{place}: a calibration input masks a whole row of this softmax; leave it out")
            product = products.get(op)
            fit = product and product.fit(queries[product.queries], own[0], axes.get(product.queries))
            found[op] = self._fewest(own, fit, axes.get(op.operands[0]), rows)
        return {op: shift for op, shift in found.items() if shift is not None}

    def _fewest(self, logs: Tensor, fit: tuple[Tensor, ...] | None, axis: int | None, rows: int) -> _Shift | None:
        """`logs` is [centred or not, squarings, samples, ...]. Independent rows, along `axis`, share their offsets."""
        keys, *left = fit or (None,)
        # Offsets come from what the whole fit leaves, and spreads from what it leaves of samples that it has not seen.
        logs = torch.cat([logs, *(each[None] for each in left)])
        offsets = logs.mean(2)
        if axis is not None:
            by_row = offsets.unflatten(2 + axis, (rows, -1))
            offsets = by_row.mean(2 + axis, keepdim=True).expand_as(by_row).reshape(offsets.shape)
        low, high = (logs - offsets[:, :, None]).flatten(2).aminmax(dim=2)
        for squarings, spreads in enumerate((high - low).T):
            limit, factor = self.reach * (1.0 if squarings else _PRECISE_SHARE), 2**squarings
            if keys is not None and spreads[3] <= min(limit, spreads[0].item()):
                return _Shift(squarings, False, compact(offsets[2, squarings] * factor), keys[squarings] * factor)
            for centred in (False, True):
                if spreads[int(centred)] <= limit:
                    return _Shift(squarings, centred, compact(offsets[int(centred), squarings] * factor))
        return None


def _has_many_rows(op: Operation) -> bool:
    """A classifier's one row for each input is best centred by its mean, which also proves its denominator's floor."""
    return len(shape_of(op.operands[0])) > 2 or not isinstance(op.operands[1].owner, core.MaterialRef)


def _mean_in_the_clear(op: Operation, x: Tensor, kept: Tensor) -> Tensor:
    axis = 1 + get_attribute(op, "axis")
    is_constant = isinstance(op.operands[1].owner, core.MaterialRef)
    return (x * kept).sum(axis, True) / kept.sum(axis, True) if is_constant else x.mean(axis, True)


def _counts(mask: Tensor, x: Traced, axis: int) -> tuple[Tensor, Tensor]:
    mask = mask.reshape((1,) * (x.ndim - mask.dim()) + tuple(mask.shape))
    return mask, mask.sum(axis, keepdim=True) * (x.shape[axis] // mask.shape[axis])


def _mean(op: Operation, x: Traced) -> Traced:
    """Over the scores that a constant mask keeps, or else over all."""
    axis, mask = get_attribute(op, "axis"), x.emitter.wrap(op.operands[1])
    if isinstance(mask, Traced):
        return x.mean([axis], keepdim=True)
    mask, counts = _counts(mask, x, axis)
    return (x * (mask / counts)).sum([axis], keepdim=True)


def _expanded(op: Operation, x: Traced, shift: _Shift) -> tuple[Traced, Traced, Traced]:
    """For scores that are centred already: the softmax's numerator and denominator, and its logarithmic sum."""
    axis = get_attribute(op, "axis")
    mask = x.emitter.wrap(op.operands[1])
    squarings, _, offset, _ = shift
    powers = ((x if offset is None else x - offset) / 2**squarings).apply("exp") * mask
    total = powers.sum([axis], keepdim=True)
    if offset is None and isinstance(mask, Tensor):
        # By Jensen's inequality the mean of exp is at least exp of the mean, which is 1.
        total.within(_counts(mask, x, axis)[1].min().item(), torch.finfo(torch.float32).max)
    logarithm = total.apply("log") * 2**squarings + (0.0 if offset is None else offset)
    for left in reversed(range(squarings)):
        if offset is None:
            powers = (powers / total).within(0, 1) ** 2
            total = powers.sum([axis], keepdim=True).within(1 / x.shape[axis], 1)
        else:
            # The next division makes up for this one's error, so a rough reciprocal will do.
            powers = (powers * total.apply("power", -1, relative=ROUGH_FIT)) ** 2
            total = powers.sum([axis], keepdim=True).roughly(ROUGH)
        logarithm = logarithm + total.apply("log") * 2**left
    return powers, total, logarithm
