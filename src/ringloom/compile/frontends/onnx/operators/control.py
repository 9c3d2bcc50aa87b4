"""Branches, loops, which are unrolled, and sequences, which are lists."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringloom.compile.frontends.onnx.operators.table import OPERATORS, Operator, defines, known, known_integer, tensor
from ringloom.support.errors import CaptureError

# A loop that goes on for longer is taken to have no end.
_LONGEST = 10_000


@defines("If")
def _branch(condition: Any, *, then_branch: Operator, else_branch: Operator) -> Any:
    if not isinstance(condition, Tensor):
        return tuple(then_branch() if condition.item() else else_branch())
    pairs = list(zip(then_branch(), else_branch(), strict=True))
    if any(x.shape != y.shape for x, y in pairs):
        raise CaptureError("its condition depends on the data, so its branches have to give the same shapes")
    return tuple(torch.where(condition.reshape(()), tensor(x), tensor(y)) for x, y in pairs)


def _stacked(items: Sequence[Any], axis: int = 0) -> Tensor:
    return torch.stack([tensor(item) for item in items], axis)


@defines("Loop")
def _loop(count: Any, condition: Any, *state: Any, body: Operator) -> Any:
    goes_on, steps = np.array(True) if condition is None else condition, []
    for step in itertools.count():
        if count is not None and step >= known_integer(count):
            break
        if condition is not None and isinstance(goes_on, Tensor):
            raise CaptureError("its end depends on the data; give it a fixed number of steps")
        if condition is not None and not goes_on.item():
            break
        if step == _LONGEST:
            raise CaptureError(f"it takes more than {_LONGEST:,} steps")
        goes_on, *results = body(np.array(step, np.int64), goes_on, *state)
        state = tuple(results[: len(state)])
        steps.append(results[len(state) :])
    return (*state, *map(_stacked, zip(*steps, strict=True)))


@defines("Scan")
def _scan(
    *inputs: Any,
    opset: int,
    body: Operator,
    num_scan_inputs: int,
    scan_input_axes: Any = None,
    scan_input_directions: Any = None,
    scan_output_axes: Any = None,
    scan_output_directions: Any = None,
) -> Any:
    if opset < 9:
        raise CaptureError("it is of opset 8; export the model with a later one")

    def ordered(items: Sequence[Any], directions: Any, at: int) -> Sequence[Any]:
        return items[::-1] if directions and directions[at] else items

    state, steps = list(inputs[:-num_scan_inputs]), []
    scanned = [
        ordered(tensor(x).unbind(scan_input_axes[at] if scan_input_axes else 0), scan_input_directions, at)
        for at, x in enumerate(inputs[-num_scan_inputs:])
    ]
    for items in zip(*scanned, strict=True):
        results = body(*state, *items)
        state = results[: len(state)]
        steps.append(results[len(state) :])
    outputs = [
        _stacked(ordered(items, scan_output_directions, at), scan_output_axes[at] if scan_output_axes else 0)
        for at, items in enumerate(zip(*steps, strict=True))
    ]
    return (*state, *outputs)


@defines("SplitToSequence")
def _split(x: Tensor, split: Any = None, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    return list(x.unbind(axis) if split is None and not keepdims else x.split(known(split) or 1, axis))


@defines("ConcatFromSequence")
def _join(items: list[Any], axis: int, new_axis: int = 0) -> Tensor:
    return _stacked(items, axis) if new_axis else torch.cat([tensor(item) for item in items], axis)


@defines("SequenceInsert")
def _insert(items: list[Any], item: Any, position: Any = None) -> list[Any]:
    at = len(items) if position is None else known_integer(position)
    return [*items[:at], item, *items[at:]]


@defines("SequenceErase")
def _erase(items: list[Any], position: Any = -1) -> list[Any]:
    kept = list(items)
    del kept[known_integer(position)]
    return kept


OPERATORS["SequenceConstruct"] = lambda *items: list(items)
OPERATORS["SequenceAt"] = lambda items, position: items[known_integer(position)]
OPERATORS["SequenceLength"] = lambda items: np.array(len(items), np.int64)
