"""Makes inputs that the guard lets through, and that may magnify the error of a fit more than the calibration does.

An element that rests in the calibration may be a gain on a function's result, so it is moved about its accepted range.
A function with a pole magnifies the errors before it most at the end of its margin, so rows are shrunk towards zero.
"""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.analysis.agreement import leave_out
from ringloom.compile.analysis.bounds import Domain, Ranges
from ringloom.compile.analysis.runs import SURVEY_WORK, CalibrationRuns
from ringloom.compile.tensor.emitter import formula_of
from ringloom.compile.tensor.request import Samples
from ringloom.compile.tensor.signature import Argument

_SAMPLES = 512
# An element rests if it moves this many times less than the liveliest of its input, in at least as many observations.
_RESTING = 16
# A row moves by 2^−u of the way to the end of its range, or shrinks to 2^−u of its size, for a random u up to this.
_OCTAVES = 10
# `decrypt` refuses a result of 4 times its bound, which is a power of two.
_REFUSED = 8


def unusual_samples(ranges: Ranges, domains: Mapping[Operation, Domain]) -> Samples | None:
    """With the results of the exact functions. None if no element rests and no function has a pole."""
    runs, generator = ranges.runs, torch.Generator().manual_seed(0)
    rows = runs.signature.row_count
    has_pole = any(next(formula_of(op).singular_operands(torch.ones(1)), None) for op in domains)
    count = max(min(math.ceil(_SAMPLES / rows), SURVEY_WORK // runs.work), 2)
    numbers = torch.arange(count) * len(runs.samples) // count
    typical = tuple(x[numbers].double() for x in runs.samples.inputs)
    by_row = {at: rows if at in runs.signature.rows else 1 for at in range(len(typical))}
    moved = list(typical)
    shares = 2 ** (-_OCTAVES * torch.rand((count, rows, 1), generator=generator, dtype=torch.float64))
    shrinks = has_pole & (torch.rand((count, rows, 1), generator=generator) < 0.5)
    for at, argument in enumerate(runs.signature.arguments):
        if argument.dtype.is_floating_point and at not in runs.request.feedback.values():
            own = slice(by_row[at])
            moved[at] = _moved(
                runs.samples.inputs[at], typical[at], argument, shares[:, own], shrinks[:, own], generator
            )
    if all(map(torch.equal, moved, typical)):
        return None

    outside = {op: partial(_is_outside, domain) for op, domain in domains.items()}
    results = leave_out(runs.on(_with_results(runs, tuple(moved))), outside).results
    passes = torch.ones(count, rows, dtype=torch.bool)
    assert runs.block.last_op is not None
    for y, value, result in zip(results, runs.block.last_op.operands, runs.signature.results, strict=True):
        limit = _REFUSED * max(map(abs, ranges.bounds(value))) * result.unit
        passes &= (y.abs() <= limit).all(1).reshape(count, rows, -1).all(2)
    kept = (
        x.reshape(count, own, -1).where(passes.view(count, own, -1).all(2, True), old.reshape(count, own, -1))
        for x, old, own in zip(moved, typical, by_row.values(), strict=True)
    )
    return _with_results(runs, tuple(x.view_as(old) for x, old in zip(kept, typical, strict=True)))


def _moved(
    samples: Tensor, x: Tensor, argument: Argument, shares: Tensor, shrinks: Tensor, generator: torch.Generator
) -> Tensor:
    """`shares` and `shrinks` are [samples, rows, 1]."""
    rows = shares.shape[1]
    table = samples.reshape(len(samples) * rows, -1)
    widths = table.amax(0) - table.amin(0)
    rests = (_RESTING * widths <= widths.max()) & (len(table) >= _RESTING)
    low, high = (end.expand(argument.shape).reshape(rows, -1) for end in argument.ends)
    flat = x.reshape(len(x), rows, -1)
    ends = low.where(torch.rand(flat.shape, generator=generator) < 0.5, high)
    pushed = flat + rests * shares * (ends - flat)
    return argument.rounded((flat * shares).clamp(low, high).where(shrinks, pushed)).view_as(x)


def _is_outside(domain: Domain, x: Tensor) -> Tensor:
    return (x < domain.low) | (x > domain.high)


def _with_results(runs: CalibrationRuns, inputs: tuple[Tensor, ...]) -> Samples:
    runs = runs.on(Samples(inputs))
    pieces = [runs.run(numbers) for numbers in runs.split(torch.arange(len(runs.samples)))]
    ends = [0, -1][: runs.request.calls]
    return Samples(inputs, tuple(torch.cat(each)[:, ends] for each in zip(*pieces, strict=True)))
