"""Compares a circuit's plan with its function on given inputs."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ringloom.ckks.layout import Floats
from ringloom.client import tensors
from ringloom.client.interface import Interface
from ringloom.support.errors import InputError
from ringloom.support.markup import Table, as_html, as_text

if TYPE_CHECKING:
    from ringloom.compile.frontends.model.reference import UserFunction
    from ringloom.compile.tensor.approximation.reference import LayerError, Reference

# The function's own result may be off by this many times the rounding error that the samples showed.
_ROUNDINGS = 2


@dataclass(frozen=True, repr=False)
class Check:
    """What `Circuit.check` found. It prints as a table.

    `layers` has the error of approximation after each layer. `errors` has the largest error of each result, noise
    included, and `allowed` the largest that the tolerance allows there. `overruns` names each range that was left.
    """

    layers: tuple[LayerError, ...]
    errors: tuple[float, ...]
    allowed: tuple[float, ...]
    overruns: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether no range was overrun and every result is within its tolerance."""
        return not self.overruns and all(error <= most for error, most in zip(self.errors, self.allowed, strict=True))

    def __str__(self) -> str:
        return as_text(self._parts())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return as_html(self._parts())

    def _parts(self) -> list[str | Table]:
        rows = [(x.layer, os.path.basename(x.source), f"{x.magnitude:.3g}", f"{x.error:.2g}") for x in self.layers]
        results = (
            f"Result {position}: error {error:.2g}, {'within' if error <= most else 'ABOVE'} the allowed {most:.2g}"
            for position, (error, most) in enumerate(zip(self.errors, self.allowed, strict=True))
        )
        table = Table(("Layer", "Source", "Largest value", "Approximation error"), rows)
        return [table, *results, *(f"Overrun: {overrun}" for overrun in self.overruns)]


def to_calls(
    interface: Interface, inputs: Sequence[Floats], check_range: bool
) -> tuple[int | None, list[list[Tensor]]]:
    """The rows of a full set of clear inputs, and the inputs of each run of the program."""
    rows = tensors.common_rows(interface, {position: x.shape for position, x in enumerate(inputs)})
    chunks = [tensors.to_chunks(interface, position, x, check_range=check_range) for position, x in enumerate(inputs)]
    return rows, tensors.by_call(interface, list(map(torch.from_numpy, chunks)), rows)


def compare(
    interface: Interface,
    reference: Reference | None,
    function: tuple[UserFunction, tuple[Tensor, ...]] | None,
    inputs: Sequence[Floats],
    simulated: Sequence[Tensor],
    allowed: tuple[float, ...],
) -> Check:
    """Compares the plan's results on these inputs, `simulated`, with those of the captured program and the function."""
    overruns = []
    for position, x in enumerate(inputs):
        try:
            tensors.to_chunks(interface, position, x)
        except InputError as refusal:
            overruns.append(str(refusal))
    rows, calls = to_calls(interface, inputs, check_range=False)
    calls = [[x * spec.unit for x, spec in zip(call, interface.inputs, strict=True)] for call in calls]

    layers: dict[tuple[str, str], LayerError] = {}
    for row in (row for call in calls for row in (reference.compare(call) if reference else ())):
        old = layers.get((row.layer, row.source), row)
        error, magnitude = max(old.error, row.error), max(old.magnitude, row.magnitude)
        overrun = old.overrun or row.overrun
        layers[row.layer, row.source] = replace(row, error=error, magnitude=magnitude, overrun=overrun)
    overruns += [f"{row.layer} at {row.source}: {row.overrun}".lstrip() for row in layers.values() if row.overrun]

    def distances(results: Iterable[Sequence[Tensor]]) -> Iterator[Tensor]:
        for result, chunks in zip(simulated, zip(*results, strict=True), strict=True):
            exact = chunks[0] if rows is None else torch.cat(chunks)[:rows]
            if exact.dim() < result.dim():
                # The function's own index has to be among the marked ones.
                result, exact = result.gather(-1, exact.long()[..., None]), torch.ones(())
            # No result can be nearer than its own dtype holds.
            held = exact.double().abs() * (torch.finfo(result.dtype).eps / 2 if result.is_floating_point() else 0)
            yield ((result.double() - exact.double()).abs() - held).clamp_min(0).nan_to_num(math.inf, math.inf)

    errors = (
        [each.max().item() for each in distances(map(reference.exact, calls))] if reference else [0.0] * len(allowed)
    )
    if function is not None:
        own = [results for call in calls if (results := function[0](call)) is not None]
        if len(own) < len(calls):
            overruns.append("The function itself refuses this input.")
        else:
            # Its own rounding is known from the samples alone, and may be larger here.
            apart = (
                each.max() - _ROUNDINGS * most.max() for each, most in zip(distances(own), function[1], strict=True)
            )
            errors = [max(error, each.item()) for error, each in zip(errors, apart, strict=True)]
    return Check(tuple(layers.values()), tuple(errors), allowed, tuple(overruns))
