"""Decides whether a circuit may take more or fewer rows than its example had.

A captured program shows what a function does to the example's number of rows only. With one row, a mean over the rows
leaves no trace in it, and `x / len(x)` is a constant with any number. So the function is asked again, with another.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ringloom.compile.export.capture import capture_circuit
from ringloom.compile.export.inputs import flatten_example
from ringloom.compile.packing.rows import independent_rows
from ringloom.compile.passes.packing import Packing
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.signature import Signature
from ringloom.errors import RingloomError
from ringloom.pipeline import Compilation

# Two runs of one function agree to this share of its result, or to what its dtype can hold.
_AGREEMENT = 1e-5


def row_inputs(function: Any, example: object, compilation: Compilation) -> tuple[int, ...]:
    """The inputs whose rows may be cut into batches, for a `compilation` of `function` that has been packed."""
    signature, request = compilation.workspace[Signature], compilation.workspace[Request]
    lengths = {result.shape[:1] for result in signature.results}
    positions = compilation.workspace[Packing].row_inputs
    if lengths == {(1,)}:
        positions = tuple(place for place, argument in enumerate(signature.arguments) if argument.shape[:1] == (1,))
    if not positions:
        return ()

    (rows,) = lengths.pop()
    other = 5 if rows == 3 else 3
    _, nesting = flatten_example(example)
    samples = [sample.to(argument.dtype) for sample, argument in zip(request.samples, signature.arguments, strict=True)]
    call = _unguarded(function) if isinstance(function, ExportedProgram) else function

    def batch(picked: Tensor) -> tuple[object, ...]:
        """The arguments, with the given rows of the samples."""
        leaves = [
            each.flatten(0, 1)[picked % (len(each) * rows)] if place in positions else each[0].clone()
            for place, each in enumerate(samples)
        ]
        return pytree.tree_unflatten(leaves, nesting)

    def run(picked: Tensor) -> list[Tensor]:
        with torch.no_grad():
            return [leaf for leaf in pytree.tree_leaves(call(*batch(picked))) if leaf is not None]

    try:
        together = run(torch.arange(other))
    except Exception:
        # A function that takes the example's number of rows alone means no more than its program shows.
        return positions if rows > 1 else ()
    apart = [run(torch.arange(start, start + rows)) for start in range(0, other, rows)]
    if not all(map(_agree, together, zip(*apart, strict=True))):
        return ()
    if rows > 1:
        return positions
    public = [place for place, argument in enumerate(signature.arguments) if argument.public]
    try:
        wider = capture_circuit(call, batch(torch.arange(other)), ranges=(0, 1), public=public)
    except RingloomError:
        return ()
    is_proved = independent_rows(wider.program.function(), wider.material_bindings) == positions
    return positions if is_proved and all(len(result) == other for result in together) else ()


def _unguarded(exported: ExportedProgram) -> Any:
    """The graph as a module that takes any shapes that its operations do."""
    module: Any = exported.module(check_guards=False)
    module.validate_inputs = False
    return module


def _agree(together: Tensor, batches: Sequence[Tensor]) -> bool:
    if together.dim() == 0 or (apart := torch.cat(list(batches))[: len(together)]).shape != together.shape:
        return False
    share = max(_AGREEMENT, 4 * torch.finfo(together.dtype).eps) if together.is_floating_point() else 0
    return bool((together.double() - apart.double()).abs().max() <= share * apart.double().abs().max())
