"""The operators that only move elements, or read a shape."""

import math
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.compile.frontends.onnx.operators.table import (
    OPERATORS,
    Operator,
    chosen,
    defines,
    element_type_of,
    fixed,
    known,
    known_integer,
    on_tensors,
    tensor,
)

_MOVES: dict[str, Operator] = {
    "Concat": lambda *inputs, axis: torch.cat(inputs, axis),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
}
OPERATORS.update({name: on_tensors(function) for name, function in _MOVES.items()})
OPERATORS["Shape"] = lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64)
OPERATORS["Size"] = lambda x: np.array(x.numel(), np.int64)
OPERATORS["Squeeze"] = lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(known(axes))
OPERATORS["Unsqueeze"] = lambda x, axes: x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), known(axes)).shape)
OPERATORS["Expand"] = lambda x, shape: x.expand(np.broadcast_shapes(x.shape, known(shape)))
OPERATORS["Tile"] = lambda x, repeats: x.repeat(known(repeats))


@defines("EyeLike")
def _eye(x: Tensor, dtype: int = 0, k: int = 0) -> Any:
    return np.eye(x.shape[0], x.shape[1], k, onnx.helper.tensor_dtype_to_np_dtype(dtype or element_type_of(x)))


@defines("Gather")
def _gather(x: Any, indices: Any, axis: int = 0) -> Tensor:
    x, axis = tensor(x), axis % x.ndim
    if not isinstance(indices, Tensor):
        return x[(slice(None),) * axis + (tensor(indices).long(),)]
    table = x.movedim(axis, 0)
    rows = F.embedding(indices, table.reshape(len(table), -1)).reshape(*indices.shape, *table.shape[1:])
    return rows.movedim(list(range(indices.ndim)), list(range(axis, axis + indices.ndim)))


@defines("OneHot")
def _one_hot(indices: Tensor, depth: Any, values: Any, axis: int = -1) -> Tensor:
    off, on = tensor(values).unbind()
    marks = F.one_hot(indices.long(), known_integer(depth))
    return (marks * (on - off) + off).movedim(-1, axis)


def _positions(x: Any, first: int = 0) -> np.ndarray:
    return np.arange(first, first + math.prod(x.shape)).reshape(x.shape)


def _moving(*data: int) -> Operator:
    """An operator that only moves the elements of these inputs. Run on their positions, it shows where each goes."""

    def apply(*inputs: Any, on_arrays: Operator, **_: Any) -> Tensor:
        arrays, count = [x if at in data else fixed(x) for at, x in enumerate(inputs)], 0
        for at in data:
            arrays[at] = _positions(inputs[at], count + 1).astype(np.float64)  # 0 stands for padding
            count += arrays[at].size
        elements = torch.cat([tensor(inputs[at]).flatten() for at in data])
        return F.pad(elements, (1, 0))[tensor(on_arrays(*arrays).astype(np.int64))]

    return apply


defines("Compress DepthToSpace GatherND ReverseSequence SpaceToDepth Trilu")(_moving(0))
OPERATORS["TensorScatter"] = _moving(0, 1)


def _scatter(x: Any, targets: np.ndarray, updates: Any, reduction: str) -> Tensor:
    """Writes or adds each update to its target, which is a position in the flattened x."""
    flat, updates, targets = tensor(x).flatten(), tensor(updates).flatten(), targets.ravel()
    if chosen({"none": False, "add": True}, reduction, "reduction"):
        return flat.index_add(0, tensor(targets), updates).reshape(x.shape)
    sources = _positions(x)
    sources.flat[targets] = _positions(targets, len(flat))
    return torch.cat([flat, updates])[tensor(sources)]


@defines("Scatter ScatterElements")
def _scatter_elements(x: Any, indices: Any, updates: Any, axis: int = 0, reduction: str = "none") -> Tensor:
    places = list(np.indices(indices.shape))
    places[axis] = fixed(indices)
    return _scatter(x, _positions(x)[tuple(places)], updates, reduction)


@defines("ScatterND")
def _scatter_slices(x: Any, indices: Any, updates: Any, reduction: str = "none") -> Tensor:
    return _scatter(x, _positions(x)[tuple(np.moveaxis(fixed(indices), -1, 0))], updates, reduction)


@defines("Reshape")
def _reshape(x: Tensor, shape: Any, allowzero: int = 0) -> Tensor:
    return x.reshape([size or (0 if allowzero else x.shape[axis]) for axis, size in enumerate(known(shape))])


@defines("Slice")
def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    count = len(known(starts))
    for start, end, axis, step in zip(
        known(starts), known(ends), known(axes) or range(count), known(steps) or [1] * count, strict=True
    ):
        x = x.index_select(axis, tensor(np.arange(x.shape[axis])[start:end:step]))
    return x


@defines("Split")
def _split(x: Tensor, split: Any = None, *, outputs: int, axis: int = 0, num_outputs: int = 0) -> Any:
    return tuple(x.split(known(split) or -(-x.shape[axis] // outputs), axis))


@defines("Pad")
def pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: Any = "constant") -> Tensor:
    axes = known(axes) or range(x.ndim)
    filler = 0 if value is None else value
    for axis, before, after in zip(axes, known(pads), known(pads)[len(axes) :], strict=False):
        if mode == "constant" and (before or after):
            filler = filler if isinstance(filler, Tensor) else np.ravel(filler)[0].item()
            # A negative pad may cut into what the other end adds.
            grown = F.pad((x - filler).movedim(axis, -1), (max(before, 0), max(after, 0)))
            x = F.pad(grown, (min(before, 0), min(after, 0))).movedim(-1, axis).add(filler).to(x.dtype)
        elif before or after:
            kept = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
            x = x.index_select(axis, tensor(np.pad(kept, (max(before, 0), max(after, 0)), mode)))
    return x
