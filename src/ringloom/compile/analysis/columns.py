"""Gives a table's column an accepted range of its own, where a value beyond it would wreck a whole ciphertext.

The range of a whole table admits an age of 5,100 beside an income. A mild overrun costs only its own row, so a column's
range ends only where every trial row that is pushed there lands far outside some function's interval.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from xdsl.ir import SSAValue

from ringloom.compile.analysis.margins import rounded
from ringloom.compile.analysis.runs import CalibrationRuns
from ringloom.compile.tensor.maps.constructors import compact
from ringloom.compile.tensor.request import Samples
from ringloom.compile.tensor.signature import Argument

# An interface shows where a range ends, which depends on the weights. So the margins that are tried lie far apart.
_WIDTHS = (1, 4, 16, 64, 256)
# An operand this many radii from the centre of its interval makes any polynomial explode.
_FAR_OUTSIDE = 3.0
# Each end is tried on this many samples, or on fewer if all the trials would pass `_WORK` elements.
_SAMPLES = 8
_WORK = 2**29

Intervals = Mapping[SSAValue, tuple[float, float]]


def tightened(runs: CalibrationRuns, intervals: Intervals) -> tuple[Argument, ...]:
    """The arguments, given the interval on which each operand's function is fitted."""
    arguments, request = list(runs.signature.arguments), runs.request
    for position in set(request.calibrated) - set(request.feedback.values()):
        argument = arguments[position]
        if not argument.dtype.is_floating_point or len(argument.shape) not in (1, 2) or argument.shape[-1] == 1:
            continue
        table = runs.samples.inputs[position].reshape(-1, argument.shape[-1]).double()
        least, most = table.aminmax(dim=0)
        ends = torch.stack([bound.expand(argument.shape[-1]) for bound in (argument.low, argument.high)])
        for width in _WIDTHS:
            closer = torch.stack(rounded(least - width * (most - least), most + width * (most - least)))
            sides, columns = (torch.stack([closer[0] > ends[0], closer[1] < ends[1]]) & (most > least)).nonzero().T
            wrecks = _wrecks(runs, intervals, position, columns, closer[sides, columns])
            ends[sides[wrecks], columns[wrecks]] = closer[sides, columns][wrecks]
        arguments[position] = replace(argument, low=compact(ends[0]), high=compact(ends[1]))
    return tuple(arguments)


def _wrecks(runs: CalibrationRuns, intervals: Intervals, position: int, columns: Tensor, values: Tensor) -> Tensor:
    """For each of the `columns`, whether its value in the first row of every trial sample lands far outside."""
    count = min(_SAMPLES, len(runs.samples), _WORK // (len(_WIDTHS) * runs.work * max(len(columns), 1)))
    wrecks = torch.full((len(columns),), count > 0)
    for sample in range(count):
        # One sample that bears a value settles it, and most are settled by the first.
        for trials in runs.split(wrecks.nonzero().flatten(), 1):
            inputs = [x[sample].double().expand(len(trials), *x.shape[1:]) for x in runs.samples.inputs]
            inputs[position] = inputs[position].clone(memory_format=torch.contiguous_format)
            inputs[position].view(len(trials), -1)[torch.arange(len(trials)), columns[trials]] = values[trials]
            wrecks[trials] = _lands_far_outside(runs.on(Samples(tuple(inputs))), intervals)
    return wrecks


def _lands_far_outside(runs: CalibrationRuns, intervals: Intervals) -> Tensor:
    far = torch.zeros(len(runs.samples), dtype=torch.bool)

    def watch(value: SSAValue, x: Tensor) -> Tensor:
        if value in intervals:
            low, high = intervals[value]
            far.logical_or_(((2 * x - low - high).abs() > _FAR_OUTSIDE * (high - low)).reshape(len(x), -1).any(1))
        return x

    runs.run(torch.arange(len(far)), watch, calls=1)
    return far
