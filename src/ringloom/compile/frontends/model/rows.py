"""Decides whether a circuit may take more or fewer rows than its example had.

A captured program shows what a function does to the example's number of rows only. With one row, a mean over the rows
leaves no trace in it, and `x / len(x)` is a constant with any number. So the function is asked again, with another,
and with each number at which its Python code takes another way.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ringloom.compile.frontends.model.counting import RowCounter
from ringloom.compile.frontends.model.program import lower_trace
from ringloom.compile.frontends.model.reference import UserFunction
from ringloom.compile.frontends.model.tracing import one_at_a_time, trace
from ringloom.compile.tensor.rows import independent_rows
from ringloom.compile.tensor.scaling.merging import merge_linear_maps
from ringloom.compile.tensor.signature import Signature
from ringloom.errors import RingloomError
from ringloom.pipeline import Compilation

# Two runs of one function agree to this share of its result, or to what its dtype can hold.
_AGREEMENT = 1e-5
# A number of rows that few other sizes are multiples of.
_TELLING_ROWS = 11
# A branch on the number of rows is tried if it takes no more input elements than this, and else counts as mixing them.
_MOST_TRIED = 2**20


def row_inputs(
    function: UserFunction, captured: Compilation, signature: Signature, samples: Sequence[Tensor]
) -> tuple[int, ...]:
    """The inputs whose rows may be cut into batches."""
    lengths = {result.shape[:1] for result in signature.results}
    if len(lengths) > 1 or lengths == {()}:
        return ()
    (rows,) = lengths.pop()
    positions = tuple(place for place, argument in enumerate(signature.arguments) if argument.shape[:1] == (rows,))
    if positions and rows > 1:
        proved = independent_rows(captured.program.function(), captured.material_bindings)
        positions = proved or _after_merging(captured)
    if not positions:
        return ()

    def batch(start: int, count: int) -> list[Tensor]:
        picked = torch.arange(start, start + count)
        return [
            each[picked // rows % len(each), picked % rows] if place in positions else each[0]
            for place, each in enumerate(samples)
        ]

    other = 5 if rows == 3 else 3
    if (together := function(batch(0, other))) is None:
        # The function refuses any other number of rows, so its program is all there is to go by.
        return positions if rows > 1 else ()

    def agrees(results: list[Tensor] | None, count: int) -> bool:
        """A function that refuses so many rows gives nothing that a circuit could contradict."""
        if results is None:
            return True
        starts = range(0, min(count, max(other, _TELLING_ROWS)), rows)
        apart = [each for start in starts if (each := function(batch(start, rows)))]
        return bool(apart) and all(map(partial(_agree, count), results, zip(*apart, strict=True)))

    if not agrees(together, other):
        return ()
    row_size = sum(math.prod(signature.arguments[place].shape[1:]) for place in positions)
    waiting, tried = {_TELLING_ROWS}, {rows, other} - {_TELLING_ROWS}
    while waiting:
        tried.add(count := min(waiting))
        if count > _TELLING_ROWS and (count * row_size > _MOST_TRIED or len(tried) > _TELLING_ROWS * 3):
            return ()
        inputs, counter = batch(0, count), RowCounter(count)
        with one_at_a_time(), counter.watching():
            results = function(inputs)
        if not agrees(results, count):
            return ()
        waiting = (waiting | (counter.turning_points() if count >= _TELLING_ROWS else set())) - tried
    if rows > 1:
        return positions
    examples = [torch.zeros(x.shape, dtype=dtype) for x, dtype in zip(batch(0, other), function.dtypes, strict=True)]
    arguments = [replace(each, shape=tuple(x.shape)) for each, x in zip(signature.arguments, examples, strict=True)]
    try:
        wider = lower_trace(trace(function.function, examples, function.form), arguments).compilation
    except RingloomError:
        return ()
    is_proved = independent_rows(wider.program.function(), wider.material_bindings) == positions
    return positions if is_proved and all(len(result) == other for result in together) else ()


def _after_merging(captured: Compilation) -> tuple[int, ...]:
    """The inputs with independent rows once linear maps are merged, as one map may mix rows that the next separates."""
    merged = Compilation(captured.program.clone(), material_bindings=dict(captured.material_bindings))
    merge_linear_maps(merged, final=False)
    return independent_rows(merged.program.function(), merged.material_bindings)


def _agree(rows: int, together: Tensor, batches: Sequence[Tensor]) -> bool:
    """Whether a result for so many rows begins as the `batches` do."""
    if together.shape[:1] != (rows,):
        return False
    apart = torch.cat(list(batches))[:rows]
    if (together := together[: len(apart)]).shape != apart.shape:
        return False
    share = max(_AGREEMENT, 4 * torch.finfo(together.dtype).eps) if together.is_floating_point() else 0
    return bool((together.double() - apart.double()).abs().max() <= share * apart.double().abs().max())
