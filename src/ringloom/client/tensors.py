"""Between the user's tensors and the program's slots: checks on the way in, rows in chunks, and the way back."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ringloom.ckks.layout import Floats
from ringloom.client.names import label, merged, take_named
from ringloom.errors import InputError

if TYPE_CHECKING:
    from ringloom.client.interface import Input, Interface, Output

# A bound that the user wrote as 0.1 has to admit the float32 nearest to it.
_RANGE_SLACK = 2.0**-22
_INDICES_KEPT = 1000
# The highest number that an additive mask may fill in.
_MASKED = -1e4


def as_input(interface: Interface, position: int, value: object) -> Tensor:
    """A tensor, NumPy array, number or nested list as float64 on the CPU. An additive mask becomes ones and zeros."""
    x = _as_tensor(value, name := label(interface.names, position))
    if not interface.inputs[position].is_mask:
        return x
    _refuse(~((x == 0) | (x <= _MASKED)), x, name, "does not belong in an additive mask", "Give 0 or -inf.")
    return (x == 0).double()


def _as_tensor(value: object, name: str) -> Tensor:
    if np.ma.is_masked(value) or (isinstance(value, Tensor) and value.is_meta):
        raise InputError(f"Input {name} has elements without a value, as it is masked or meta. Fill them in.")
    try:
        tensor = value if isinstance(value, Tensor) else _from_array(np.array(value, order="C"))
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise InputError(
            f"Input {name} is a {type(value).__name__} that is no array of numbers. "
            "Give a tensor, a NumPy array, or nested lists whose rows have equal lengths."
        ) from None
    if tensor.is_complex():
        raise InputError(f"Input {name} is complex, and a circuit takes real values.")
    return tensor.detach().to_dense().to("cpu", torch.float64)


def _from_array(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.float64) if array.dtype.kind in "biuf" else array)


def in_order(interface: Interface, values: Sequence[object], wanted: Sequence[int], giver: str) -> tuple[object, ...]:
    """The arguments of a call that takes the `wanted` inputs. A last mapping has inputs by name, and may have others.

    Tuples are opened for as long as there are too few.
    """
    values, named = take_named(interface.names, values, giver)
    while len(values) < len(set(wanted) - named.keys()) and any(isinstance(value, tuple) for value in values):
        values = tuple(each for value in values for each in (value if isinstance(value, tuple) else [value]))
    if any(isinstance(value, Mapping) for value in values):
        raise InputError(
            "The circuit knows these inputs by position. Give a dict's tensors one by one, in the example's order. "
            "Inputs that were built from kwargs= go in one mapping, after any others."
        )
    return merged(interface.names, wanted, values, named, giver) if named else values


def count_rows(interface: Interface, position: int, shape: tuple[int, ...]) -> int | None:
    """Checks a shape. Gives its rows if the input has independent ones, which may be any number."""
    expected = interface.inputs[position].shape
    same_rows = len(shape) == len(expected) > 0 and shape[1:] == expected[1:]
    if same_rows and shape[0] and position in interface.row_inputs:
        return shape[0]
    if shape == expected:
        return None
    if same_rows and shape[0]:
        advice = "The result mixes its rows, so they cannot be split or padded. Build with an example of this size."
    elif shape and math.prod(shape) == math.prod(expected):
        advice = f"Use .reshape{expected} if the elements are in that order."
    else:
        advice = "Give that shape" + (", with any number of rows." if position in interface.row_inputs else ".")
    raise InputError(
        f"Input {label(interface.names, position)} has shape {shape}, but the circuit was built for {expected}. {advice}"
    )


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
    """A call without independent rows counts as one."""
    return interface.outputs[0].shape[0] if interface.row_inputs else 1


def to_chunks(interface: Interface, position: int, x: Tensor, *, check_range: bool = True) -> Tensor:
    """A checked input in the program's units, as [chunks, *shape]. Copies of the last row fill the last chunk."""
    spec, rows = interface.inputs[position], count_rows(interface, position, tuple(x.shape))
    name = label(interface.names, position)
    _refuse(~x.isfinite(), x, name, "is not a finite number", "Remove or replace such values.")
    if not spec.dtype.is_floating_point:
        _refuse(x != x.round(), x, name, "is not whole", f"The example was {spec.dtype}: build with a float one.")
    padding = 0 if rows is None else -rows % spec.shape[0]
    padded = torch.cat([x, x[-1:].expand(padding, *spec.shape[1:])]) if padding else x
    chunks = padded.reshape(count_chunks(interface, rows), *spec.shape)
    if check_range:
        _check_range(spec, name, chunks, x)
        chunks = chunks.clamp(spec.low, spec.high)
    return chunks / spec.unit


def by_call(interface: Interface, chunks: Sequence[Any], rows: int | None) -> list[list[Any]]:
    """From the chunks of each input to the inputs of each call. An input without rows is the same in all."""
    return [
        [each[number if position in interface.row_inputs else 0] for position, each in enumerate(chunks)]
        for number in range(count_chunks(interface, rows))
    ]


def to_calls(
    interface: Interface, inputs: Sequence[Tensor], *, check_range: bool
) -> tuple[int | None, list[list[Tensor]]]:
    """The rows of a full set of clear inputs, and the inputs of each run of the program."""
    rows = common_rows(interface, {position: tuple(x.shape) for position, x in enumerate(inputs)})
    chunks = [to_chunks(interface, position, x, check_range=check_range) for position, x in enumerate(inputs)]
    return rows, by_call(interface, chunks, rows)


def from_chunks(spec: Output, values: Floats, rows: int | None) -> Tensor:
    """A result as the user's function would give it, from its unpacked chunks in the program's units."""
    chunks = torch.from_numpy(values) * spec.unit
    result = chunks[0] if rows is None else chunks.flatten(0, 1)[:rows]
    return (result if spec.dtype.is_floating_point else result.round()).to(spec.dtype)


def split_results(interface: Interface, results: Sequence[Any]) -> list[tuple[Any, ...]]:
    """The program's flat results, by the tensor that they are part of; and last those of the guard, if any."""
    rest = iter(results)
    return [*(tuple(next(rest) for _ in range(spec.layout.count)) for spec in interface.outputs), tuple(rest)]


def _check_range(spec: Input, name: str, chunks: Tensor, x: Tensor) -> None:
    def like_input(tensor: Tensor) -> Tensor:
        return tensor.expand(chunks.shape).reshape(-1)[: x.numel()].reshape(x.shape)

    slack = _RANGE_SLACK * torch.maximum(spec.low.abs(), spec.high.abs())
    outside = like_input((chunks < spec.low - slack) | (chunks > spec.high + slack))
    if outside.any():
        first = tuple(outside.nonzero()[0].tolist())
        accepted = f"[{like_input(spec.low)[first]:.6g}, {like_input(spec.high)[first]:.6g}]"
        advice = "Clamp the input, or build with wider `ranges` or with calibration inputs like this one."
        _refuse(outside, x, name, f"is outside the accepted range {accepted}", advice)


def _refuse(wrong: Tensor, x: Tensor, name: str, fault: str, advice: str) -> None:
    if wrong.any():
        indices, count = [tuple(index) for index in wrong.nonzero()[:_INDICES_KEPT].tolist()], int(wrong.sum())
        more = f", like {count - 1} more of its values" if count > 1 else ""
        column = f", in column {indices[0][1]}," if x.dim() == 2 else ""
        raise InputError(
            f"Input {name}: {x[indices[0]]:.6g} at index {indices[0]}{column} {fault}{more}. {advice}", indices
        )
