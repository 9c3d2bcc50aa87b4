"""The error that each result may have: what the caller allows, and what the function's own floats cause."""

import math
from functools import partial

import torch
from torch import Tensor
from xdsl.ir import Operation, SSAValue

from ringloom.compile.analysis.agreement import Departure, find_departure, leave_out
from ringloom.compile.analysis.evaluate import Functions
from ringloom.compile.analysis.runs import CalibrationRuns
from ringloom.compile.ops.one_hot import Indices, apply_map
from ringloom.compile.tensor.emitter import Materials, formula_of, material_of
from ringloom.compile.tensor.request import Samples
from ringloom.ir.dialects.tensor import FunctionOp, LinearOp
from ringloom.ir.types import is_encrypted

WHOLE_ERROR = 2.0**-3
"""The most by which a whole number may be off before it is rounded, whatever the tolerance. Blur takes another ¼."""
# Calibration bounds the noise of typical inputs only, and the others' may be a few times as large.
_CALIBRATED_WHOLE_ERROR = 2.0**-5
# The ripple of a decision tells how far apart its operands are, so it stays far below the blur.
_DECISION_ERROR = 2.0**-9
# A result below this share of the program's largest value may be nothing but rounding.
_FAR_BELOW = 1e-9
# The relative error that stands for float64's rounding in one operation: that of a sum of some hundred terms.
_FLOAT64_SHARE = 1e-13
# A difference below this share of the allowed error needs no explanation, and comes out of the tolerance.
_UNREMARKABLE = 1 / 16
# Rounding is modelled this many times.
_DRAWS = 8
# So few draws miss the worst, so the function may be off by this multiple of the most that they give.
_SPARE = 4
# An operand within so many roundings of a comparison's threshold may fall on either side in the function itself.
_NEAR_TIE = 4


def allowed_errors(runs: CalibrationRuns) -> list[Tensor]:
    """`atol`, or the tolerance times a result's largest magnitude on the samples, or times 1 if it is all zero.

    A whole number is allowed only what rounding takes away again.
    """
    peaks = torch.zeros(len(runs.signature.results), dtype=torch.float64)
    for numbers, calls in runs.every():
        # The function's own results are at hand, but not those of every step of feedback.
        known = [y[numbers] for y in runs.samples.results]
        results = runs.run(numbers) if calls > 1 or any(y[:, 0].isnan().any() for y in known) else known
        peaks = peaks.maximum(torch.stack([y.nan_to_num(0, 0, 0).abs().max().double() for y in results]))
    zeros = _are_zero(runs, peaks)
    relative = runs.request.tolerance * peaks.where(~zeros, 1.0)
    given = zip(relative, runs.request.atol, runs.signature.results, strict=True)
    whole = peaks.new_tensor(_whole_error(runs))
    return [whole if y.is_whole else share if atol is None else atol for share, atol, y in given]


def _whole_error(runs: CalibrationRuns) -> float:
    names = {step.name for op in runs.block.walk() if isinstance(op, FunctionOp) for step in formula_of(op).steps}
    if names & {"step", "sinc"}:
        return _DECISION_ERROR
    return WHOLE_ERROR if runs.request.proven else _CALIBRATED_WHOLE_ERROR


def _are_zero(runs: CalibrationRuns, peaks: Tensor) -> Tensor:
    """Which results are only what rounding leaves of zero, as the mean of centred values is."""
    generator = torch.Generator().manual_seed(0)
    numbers = next(runs.pieces(2**23, _DRAWS))
    largest = 0.0

    def measure(value: SSAValue, tensor: Tensor) -> Tensor:
        nonlocal largest
        largest = max(largest, tensor.double().abs().max().item() if is_encrypted(value) else 0.0)
        return tensor

    def round_off(value: SSAValue, tensor: Tensor) -> Tensor:
        return tensor + tensor * torch.randn(tensor.shape, generator=generator) * _FLOAT64_SHARE

    exact = runs.run(numbers, measure)
    sizes = torch.stack([y.abs().max() for y in exact])
    if not (small := (sizes < _FAR_BELOW * largest) & (sizes > 0)).any():
        return peaks == 0
    moved = runs.run(numbers, lambda value, tensor: round_off(value, tensor) if is_encrypted(value) else tensor)
    changes = torch.stack([(a - b).abs().max() for a, b in zip(moved, exact, strict=True)])
    return (peaks == 0) | (small & (changes > sizes))


def account_for_rounding(
    runs: CalibrationRuns, materials: Materials, dtype: torch.dtype
) -> tuple[Samples, list[Tensor], Departure | None]:
    """Compares a freshly captured program with a function that computes in `dtype`.

    Gives the samples without the results that rounding can tip, the error of rounding in each result, and any
    departure that rounding does not explain.
    """
    eps, results = torch.finfo(dtype).eps, runs.signature.results
    jumps = [op for op in runs.block.walk() if isinstance(op, FunctionOp) and formula_of(op).has_steps]
    if jumps:
        near: Functions = {op: partial(formula_of(op).near_step, share=_NEAR_TIE * eps) for op in jumps}
        runs = runs.on(leave_out(runs, near))
    roundings = [result.rounding for result in results]
    for numbers, calls in runs.every():
        exact = runs.run(numbers, calls=calls)
        errors = runs.errors(numbers, exact)
        if all((error <= _UNREMARKABLE * result.allowed).all() for error, result in zip(errors, results, strict=True)):
            continue
        for position, reach in enumerate(_reach_of_rounding(runs, materials, numbers, exact, dtype)):
            error = errors[position]
            explained = (error <= reach) & error.isfinite()
            least = WHOLE_ERROR if results[position].is_whole else math.sqrt(eps) * exact[position].abs().max()
            tipped = explained & bool(jumps) & (error > least)
            known = runs.samples.results[position]
            known[numbers] = known[numbers].where(~tipped[:, None], math.nan)
            roundings[position] = roundings[position].maximum(error.where(explained & ~tipped, 0).amax(0))
            errors[position] = error.where(~explained, 0)
        if found := find_departure(runs, numbers, errors):
            return runs.samples, roundings, found
    return runs.samples, roundings, None


def _reach_of_rounding(
    runs: CalibrationRuns, materials: Materials, numbers: Tensor, exact: list[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    """How far each element of the results moves when values and terms of sums are off by a rounding."""
    generator, eps = torch.Generator().manual_seed(0), torch.finfo(dtype).eps

    def nudged(x: Tensor) -> Tensor:
        return x + x * torch.randn(x.shape, generator=generator) * eps

    def round_off(value: SSAValue, x: Tensor) -> Tensor:
        # What the dtype holds exactly stays as it is, so that a tie is still one.
        return x.where(x == x.to(dtype), nudged(x)) if x.is_floating_point() else x

    def summed(op: Operation, x: Tensor | Indices) -> Tensor:
        return apply_map(material_of(op, materials), nudged(x) if isinstance(x, Tensor) else x)

    maps = [op for op in runs.block.walk() if isinstance(op, LinearOp) and not material_of(op, materials).is_gather]
    functions: Functions = {op: partial(summed, op) for op in maps}
    reach = [y.abs().amax(1) * eps for y in exact]
    for _ in range(_DRAWS):
        moved = runs.run(numbers, round_off, functions, exact[0].shape[1])
        reach = [r.maximum((a - b).abs().nan_to_num(0, 0).amax(1)) for r, a, b in zip(reach, moved, exact, strict=True)]
    return [_SPARE * each for each in reach]
