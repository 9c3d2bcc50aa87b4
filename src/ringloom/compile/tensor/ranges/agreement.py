"""Holds a program of whole tensors to the results of the user's own function."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.tensor.evaluate import Functions
from ringloom.compile.tensor.ranges.runs import CalibrationRuns
from ringloom.compile.tensor.request import Samples
from ringloom.errors import PlanningError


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


def leave_out(runs: CalibrationRuns, doubtful: Functions) -> Samples:
    """The samples without the results that depend on a doubtful element. `doubtful` marks those of each operand."""

    def marked(op: Operation, x: Tensor) -> Tensor:
        function = runs.evaluator.function_of(op)
        assert function is not None
        return function(x).where(~(doubtful[op](x) | x.isnan()), math.nan)

    results = tuple(result.clone() for result in runs.samples.results)
    for numbers, calls in runs.every():
        given = runs.run(numbers, functions={op: partial(marked, op) for op in doubtful}, calls=calls)
        for known, got in zip(results, given, strict=True):
            ends = got[:, [0, -1][:calls]]
            known[numbers, : ends.shape[1]] = known[numbers, : ends.shape[1]].where(~ends.isnan(), math.nan)
    return Samples(runs.samples.inputs, results)
