"""Checks the arguments of a call. Under `invalid="nan"`, an accepted row stands in for each one that is refused."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks.layout import Floats
from ringloom.client import tensors, validity
from ringloom.client.faults import Fault, first_of
from ringloom.support.arrays import dtype_name

if TYPE_CHECKING:
    from ringloom.client.interface import Interface

_OPTION = 'With invalid="nan" such a row comes back as NaN, and you get the others.'


class Admitted(NamedTuple):
    """The inputs by position, with accepted values only. `refused` tells of each row, if rows may be refused."""

    inputs: dict[int, Floats]
    refused: NDArray[np.bool_] | None


def admit(
    interface: Interface, values: Sequence[object], invalid: validity.Invalid, positions: Sequence[int] | None = None
) -> Admitted:
    """For a call of `encrypt` on these `positions`, or else for one that has all the inputs."""
    validity.check_option(invalid)
    faults: list[Fault] = []

    def refuse(position: int, fault: Fault) -> None:
        obstacle = _obstacle(interface, position)
        if invalid == "raise":
            raise fault.error("" if obstacle else _OPTION)
        if obstacle:
            raise fault.error(f'invalid="nan" cannot leave out a row here: {obstacle}.')
        faults.append(fault)

    inputs = tensors.as_inputs(interface, values, positions, refuse)
    rows = tensors.common_rows(interface, {position: x.shape for position, x in inputs.items()})
    for position, x in inputs.items():
        tensors.check_values(interface, position, x, partial(refuse, position))
    with_rows = [position for position in inputs if not _obstacle(interface, position)]
    if invalid == "raise" or rows is None or not with_rows:
        return Admitted(inputs, None)
    refused = np.zeros(rows, bool)
    for fault in faults:
        refused |= fault.wrong.reshape(rows, -1).any(1)
    if faults:
        first = min(faults, key=lambda fault: first_of(fault.wrong)[0])
        warn(f"Refused {refused.sum():,} of {rows:,} rows, whose results will be NaN. The first: {first.cause}")
        inputs |= {at: _with_stand_ins(interface, at, inputs[at], refused) for at in with_rows}
    return Admitted(inputs, refused)


def _obstacle(interface: Interface, position: int) -> str | None:
    """Why a wrong value in this input costs more than its row, if it does."""
    if not interface.row_inputs:
        return "the circuit mixes its rows or has none, so a wrong value would change every result"
    if not set(range(len(interface.inputs)) if interface.columns else [position]) <= set(interface.row_inputs):
        return "this input is the same for all rows"
    if interface.inputs[position].public:
        return "this input is public, so the server would see which row was replaced"
    return None


def _with_stand_ins(interface: Interface, position: int, x: Floats, refused: NDArray[np.bool_]) -> Floats:
    """A refused row becomes a copy of an accepted one of its own run, and so takes no value where none went before.

    It becomes the accepted values nearest to zero if its run has no such row, and always among parties: their shares
    open its result too, which must not tell more about another row.
    """
    spec, rows = interface.inputs[position], np.flatnonzero(refused)
    size = spec.shape[0]
    is_accepted = np.pad(~refused, (0, -len(x) % size)).reshape(-1, size)
    sources = rows // size * size + is_accepted.argmax(1)[rows // size]
    x = x.copy()
    x[rows] = 0
    if interface.parties == 1:
        x[rows] = x[sources]
    low, high = (bound[rows] for bound in tensors.bounds(spec, x.shape))
    is_whole = "float" not in dtype_name(spec.dtype)
    x[rows] = x[rows].clip(np.ceil(low), np.floor(high)) if is_whole else x[rows].clip(low, high)
    return x


def warn(message: str) -> None:
    """From the user's own line, however deep the call."""
    modules = (each.frame.f_globals.get("__name__", "") for each in inspect.stack(0))
    inside = list(takewhile(lambda name: name.startswith("ringloom."), modules))
    warnings.warn(message, stacklevel=len(inside) + 1)
