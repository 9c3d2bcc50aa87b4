"""From the user's tensors to the program's inputs: the checks on the way in, and rows in chunks."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks.layout import Floats
from ringloom.client import columns
from ringloom.client.faults import Fault, Refuse, Unreadable, as_number, each_cell, fail, first_of
from ringloom.client.names import label, merged, take_named
from ringloom.support.arrays import dtype_name, is_tensor, on_host
from ringloom.support.errors import InputError

if TYPE_CHECKING:
    from ringloom.client.interface import Input, Interface

# The highest number that an additive mask may fill in.
_MASKED = -1e4


def as_input(interface: Interface, position: int, value: Any, refuse: Refuse = fail) -> Floats:
    """A tensor, NumPy array, number or nested list as float64. An additive mask becomes ones and zeros."""
    name = label(interface.names, position)
    if np.ma.is_masked(value) or (is_tensor(value) and value.is_meta):
        raise InputError(f"Input {name} has elements without a value, as it is masked or meta. Fill them in.")
    if is_tensor(value):
        value = on_host(value.to_dense().cfloat().resolve_conj() if value.is_complex() else value.to_dense().double())
    try:
        x = np.array(value, order="C")
    except (TypeError, ValueError, RuntimeError, OverflowError):
        x = np.array(None)
    if x.dtype.kind == "c":
        raise InputError(f"Input {name} is complex, and a circuit takes real values.")
    if x.dtype.kind in "OU" and x.size and x.ndim:
        x = _among_words(interface, position, np.array(value, object), refuse)
    if x.dtype.kind not in "biuf":
        raise InputError(
            f"Input {name} is a {type(value).__name__} that is no array of numbers. "
            "Give a tensor, a NumPy array, or nested lists whose rows have equal lengths."
        )
    if not interface.inputs[position].is_mask:
        return x.astype(np.float64, copy=False)
    _refuse(refuse, ~((x == 0) | (x <= _MASKED)), x, name, "does not belong in an additive mask. Give 0 or -inf")
    return np.array(x == 0, np.float64)


def _among_words(interface: Interface, position: int, cells: NDArray[Any], refuse: Refuse) -> NDArray[Any]:
    """The numbers, if some of the cells are none. Otherwise no cell is to blame, and they stay as they are."""
    x = each_cell(lambda cell: as_number(cell, math.nan), cells)
    if not (wrong := np.isnan(x)).any():
        return cells
    first = first_of(wrong)
    place = f"Input {label(interface.names, position)}: {reprlib.repr(cells[first])} at index {first}"
    cause = cells[first].cause if isinstance(cells[first], Unreadable) else f"{place} is not a number. Correct it."
    try:
        count_rows(interface, position, x.shape)
    except InputError as error:
        raise Fault(wrong, cause).error(str(error)) from None
    refuse(Fault(wrong, cause))
    return x


def as_inputs(
    interface: Interface,
    values: Sequence[object],
    positions: Sequence[int] | None = None,
    refuse: Callable[[int, Fault], None] = lambda _, fault: fail(fault),
    check_range: bool = True,
) -> dict[int, Floats]:
    """The arguments of `encrypt` for these `positions`, or else of a call with all the inputs, by position.

    A table becomes the parts of its encoding. `refuse` gets each fault with the position of its input.
    """
    wanted = range(len(interface.inputs)) if positions is None else positions
    giver = "The call" if positions is None else "The call of encrypt"
    if not interface.columns:
        values = _in_order(interface, values, wanted, giver)
    elif len(values) == 1:
        values = _parts_of_table(interface, columns.Sheet.of(values[0]), partial(refuse, 0), check_range)
    else:
        raise InputError(f"{giver} takes one table, and got {len(values)} arguments.")
    if len(values) == len(wanted):
        return {at: as_input(interface, at, x, partial(refuse, at)) for at, x in zip(wanted, values, strict=True)}
    if positions is None:
        raise InputError(f"The circuit takes {len(wanted)} inputs, the public ones included, and got {len(values)}.")
    raise InputError(
        f"encrypt takes {len(wanted)} inputs here, those at {list(wanted)}, and got {len(values)}. "
        "Leave the public inputs out, and use encrypt(x, input=i) for one alone."
    )


def _in_order(interface: Interface, values: Sequence[object], wanted: Sequence[int], giver: str) -> tuple[object, ...]:
    """A last mapping has inputs by name, and may have others. Tuples are opened for as long as there are too few."""
    values, named = take_named(interface.names, values, giver)
    while len(values) < len(set(wanted) - named.keys()) and any(isinstance(value, tuple) for value in values):
        values = tuple(each for value in values for each in (value if isinstance(value, tuple) else [value]))
    if any(isinstance(value, Mapping) for value in values):
        raise InputError(
            "The circuit knows these inputs by position. Give a dict's tensors one by one, in the example's order. "
            "Inputs that were built from kwargs= go in one mapping, after any others."
        )
    return merged(interface.names, wanted, values, named, giver) if named else values


def _parts_of_table(interface: Interface, sheet: columns.Sheet, refuse: Refuse, check_range: bool) -> list[Floats]:
    table, first = columns.read(interface.columns, sheet, refuse), interface.inputs[0]
    parts = columns.encode(interface.columns, table)
    if check_range and "numbers" in parts:
        low, high = bounds(first, first.shape)
        columns.check_ranges(interface.columns, sheet, table, low, high, refuse)
    return list(parts.values())


def count_rows(interface: Interface, position: int, shape: tuple[int, ...]) -> int | None:
    """Checks a shape. Gives its rows if the input has independent ones, which may be any number."""
    expected = interface.inputs[position].shape
    same_rows = len(shape) == len(expected) > 0 and shape[1:] == expected[1:]
    if same_rows and shape[0] and position in interface.row_inputs:
        return shape[0]
    if shape == expected:
        return None
    if same_rows and shape[0]:
        advice = (
            "The result mixes its rows or depends on their number, so they cannot be split or padded. "
            "Build with an example of this size."
        )
    elif shape and math.prod(shape) == math.prod(expected):
        advice = f"Use .reshape{expected} if the elements are in that order."
    else:
        advice = "Give that shape" + (", with any number of rows." if position in interface.row_inputs else ".")
    name = label(interface.names, position)
    raise InputError(f"Input {name} has shape {shape}, but the circuit was built for {expected}. {advice}")


def common_rows(interface: Interface, shapes: dict[int, tuple[int, ...]]) -> int | None:
    """The number of independent rows in a call with inputs of these shapes, by position."""
    rows = {position: count_rows(interface, position, shape) for position, shape in shapes.items()}
    counts = {position: count for position, count in rows.items() if count is not None}
    if len(set(counts.values())) > 1:
        listed = " and ".join(f"input {label(interface.names, at)} has {count}" for at, count in counts.items())
        raise InputError(f"These inputs need the same number of rows, but {listed}.")
    return next(iter(counts.values()), None)


def count_chunks(interface: Interface, rows: int | None) -> int:
    """How often the program runs for so many rows."""
    return 1 if rows is None else -(-rows // interface.inputs[interface.row_inputs[0]].shape[0])


def rows_of_chunk(interface: Interface) -> int:
    """The independent rows in one run of the program, or 1 for a circuit without such rows."""
    return interface.outputs[0].shape[0] if interface.row_inputs else 1


def to_chunks(interface: Interface, position: int, x: Floats, *, check_range: bool = True) -> Floats:
    """A checked input in the program's units, as [chunks, *shape]. Copies of the last row fill the last chunk."""
    spec, rows = interface.inputs[position], count_rows(interface, position, x.shape)
    check_values(interface, position, x, check_range=check_range)
    padding = 0 if rows is None else -rows % spec.shape[0]
    padded = np.concatenate([x, x[-1:].repeat(padding, 0)]) if padding else x
    chunks = padded.reshape(count_chunks(interface, rows), *spec.shape)
    if check_range:
        chunks = chunks.clip(on_host(spec.low), on_host(spec.high))
    return np.asarray(chunks / on_host(spec.unit))


def by_call(interface: Interface, chunks: Sequence[Any], rows: int | None) -> list[list[Any]]:
    """From the chunks of each input to the inputs of each call. An input without rows is the same in all."""
    return [
        [each[number if position in interface.row_inputs else 0] for position, each in enumerate(chunks)]
        for number in range(count_chunks(interface, rows))
    ]


def split_results(interface: Interface, results: Sequence[Any]) -> list[tuple[Any, ...]]:
    """The program's flat results, by the tensor that they are part of; and last those of the guard, if any."""
    rest = iter(results)
    return [*(tuple(next(rest) for _ in range(spec.layout.count)) for spec in interface.outputs), tuple(rest)]


def bounds(spec: Input, shape: tuple[int, ...]) -> list[Floats]:
    """The lowest and the highest value of each element, in an input of this shape. Each run repeats the example's."""

    def for_all_rows(bound: Floats) -> Floats:
        differs_by_row = bound.ndim == len(shape) > 0 and len(bound) > 1
        return np.broadcast_to(bound[np.arange(shape[0]) % len(bound)] if differs_by_row else bound, shape)

    return [for_all_rows(on_host(bound)) for bound in (spec.low, spec.high)]


def check_values(
    interface: Interface, position: int, x: Floats, refuse: Refuse = fail, check_range: bool = True
) -> None:
    """For an input whose shape has been checked."""
    spec, name = interface.inputs[position], label(interface.names, position)
    _refuse(refuse, ~np.isfinite(x), x, name, "is not a finite number. Remove or replace such values")
    if "float" not in dtype_name(spec.dtype):
        _refuse(refuse, x != x.round(), x, name, f"is not whole. The example was {spec.dtype}: build with a float one")
    if not check_range:
        return
    low, high = bounds(spec, x.shape)
    slack = columns.RANGE_SLACK * np.maximum(np.abs(low), np.abs(high))
    if (outside := np.asarray((x < low - slack) | (x > high + slack))).any():
        first = first_of(outside)
        accepted = f"[{low[first]:.6g}, {high[first]:.6g}]"
        _refuse(refuse, outside, x, name, f"is outside the accepted range {accepted}. {columns.OUT_OF_RANGE}")


def _refuse(refuse: Refuse, wrong: NDArray[np.bool_], x: NDArray[Any], name: str, cause: str) -> None:
    if wrong.any():
        first = first_of(wrong)
        column = f", in column {first[1]}," if x.ndim == 2 else ""
        refuse(Fault(wrong, f"Input {name}: {x[first]:.6g} at index {first}{column} {cause}."))
