"""Decides whether a circuit may take more or fewer rows than its example had.

A captured program shows what a function does to the example's number of rows only. With one row, a mean over the rows
leaves no trace in it, and `x / len(x)` is a constant with any number. So the function is asked again, with another.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ringloom.compile.frontends.model.program import lower_trace
from ringloom.compile.frontends.model.reference import UserFunction
from ringloom.compile.frontends.model.tracing import trace
from ringloom.compile.tensor.rows import independent_rows
from ringloom.compile.tensor.scaling.merging import merge_linear_maps
from ringloom.compile.tensor.signature import Signature
from ringloom.errors import RingloomError
from ringloom.pipeline import Compilation

# Two runs of one function agree to this share of its result, or to what its dtype can hold.
_AGREEMENT = 1e-5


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
    apart = [results for start in range(0, other, rows) if (results := function(batch(start, rows)))]
    if not apart or not all(map(_agree, together, zip(*apart, strict=True))):
        return ()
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


def _agree(together: Tensor, batches: Sequence[Tensor]) -> bool:
    if together.dim() == 0 or (apart := torch.cat(list(batches))[: len(together)]).shape != together.shape:
        return False
    share = max(_AGREEMENT, 4 * torch.finfo(together.dtype).eps) if together.is_floating_point() else 0
    return bool((together.double() - apart.double()).abs().max() <= share * apart.double().abs().max())
