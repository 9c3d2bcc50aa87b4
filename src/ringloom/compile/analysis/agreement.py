"""Holds a program of whole tensors to the results of the user's own function."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.analysis.evaluate import Functions
from ringloom.compile.analysis.runs import CalibrationRuns
from ringloom.compile.tensor.emitter import formula_of
from ringloom.compile.tensor.request import Samples
from ringloom.ir.dialects.tensor import FunctionOp
from ringloom.support.errors import PlanningError

# A result that a near tie moves by less than this share of its allowed error is still compared.
_UNMOVED = 1 / 8


class Departure(NamedTuple):
    """An element of a result that is off by `error` where `allowed` is allowed, on one of the samples."""

    sample: int
    result: int
    error: float
    allowed: float

    def __str__(self) -> str:
        how = f"is off by {self.error:.3g}" if math.isfinite(self.error) else "is not a finite number"
        return f"result {self.result} {how} on sample {self.sample}, where an error of {self.allowed:.3g} is allowed"

    def blame(self, name: str) -> PlanningError:
        return PlanningError(
            f"The program departs from the function after the pass {name!r}: {self}. A pass has to keep what the "
            "program computes. Mend it or leave it out; if it is one of ringloom's, please report this."
        )


def find_departure(runs: CalibrationRuns, numbers: Tensor, errors: Sequence[Tensor]) -> Departure | None:
    """The worst of the `errors`, each [samples, *shape], that neither the tolerance nor rounding allows."""
    for position, (error, result) in enumerate(zip(errors, runs.signature.results, strict=True)):
        allowed = (result.allowed + result.rounding).expand_as(error)
        if (error > allowed).any():
            place = int((error / allowed).argmax())
            sample = int(numbers[place // error[0].numel()])
            return Departure(sample, position, error.flatten()[place].item(), allowed.flatten()[place].item())
    return None


def first_departure(runs: CalibrationRuns, pieces: Iterable[tuple[Tensor, int]]) -> Departure | None:
    for numbers, calls in pieces:
        if found := find_departure(runs, numbers, runs.errors(numbers, runs.run(numbers, calls=calls))):
            return found
    return None


def leave_out(runs: CalibrationRuns, doubtful: Functions, tied: Mapping[Operation, float] | None = None) -> Samples:
    """The samples without the results that depend on a doubtful element. `doubtful` marks those of each operand.

    `tied` has the differences up to which a step may take its operands for tied. That costs only the results that move
    if it does. A mark that moves takes with it the winner's, and those of the same index in the other places of a sort.
    """

    def marked(op: Operation, x: Tensor) -> Tensor:
        return formula_of(op)(x).where(~(doubtful[op](x) | x.isnan()), math.nan)

    steps = [op for op in runs.block.walk() if isinstance(op, FunctionOp) and formula_of(op).has_steps]
    # A step passes on what it cannot know, though NaN > 0 is false.
    doubtful = {**dict.fromkeys(steps, torch.isnan), **doubtful}
    unknown = {op: partial(marked, op) for op in doubtful}
    shifted = {op: lambda x, op=op, width=width: marked(op, x - width) for op, width in (tied or {}).items()}
    results = tuple(result.clone() for result in runs.samples.results)
    for numbers, calls in runs.every():
        given = runs.run(numbers, functions=unknown, calls=calls)
        moved = runs.run(numbers, functions={**unknown, **shifted}, calls=calls) if tied else given
        for known, got, other, result in zip(results, given, moved, runs.signature.results, strict=True):
            is_firm = (got - other).abs() <= _UNMOVED * result.allowed
            if tied and result.choice:
                places = () if result.choice.distinct is None else (2 + result.choice.distinct,)
                is_firm = is_firm.all(places, keepdim=True) & ((got < 0.5) | is_firm.all(-1, keepdim=True))
            is_firm = is_firm[:, [0, -1][:calls]]
            known[numbers, : is_firm.shape[1]] = known[numbers, : is_firm.shape[1]].where(is_firm, math.nan)
    return Samples(runs.samples.inputs, results)


def uncompared(runs: CalibrationRuns) -> tuple[float, int]:
    """The largest share of a result that cannot be compared with the function, and that result's position.

    An index counts as compared if any of its marks is.
    """
    missing = (known[:, 0].isnan() for known in runs.samples.results)
    shares = (
        (x.all(-1) if y.choice else x).double().mean() for x, y in zip(missing, runs.signature.results, strict=True)
    )
    return max((share.item(), position) for position, share in enumerate(shares))


def require_compared(runs: CalibrationRuns, cause: str) -> None:
    """Raises `PlanningError` if most of some result cannot be compared, as then nothing vouches for the circuit."""
    share, position = uncompared(runs)
    if share > 0.5:
        raise PlanningError(
            f"Result {position} cannot be compared with the function on {share:.0%} of the samples, so nothing shows "
            f"that the circuit would be right. {cause}"
        )
