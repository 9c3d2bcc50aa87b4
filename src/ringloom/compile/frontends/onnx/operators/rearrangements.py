"""The operators that only move elements, or read a shape."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.compile.frontends.onnx.operators.table import (
    OPERATORS,
    Operator,
    defines,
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


@defines("Shape")
def _shape(x: Tensor, start: int = 0, end: int | None = None) -> Any:
    return np.array(x.shape[start:end], np.int64)


@defines("Size")
def _size(x: Tensor) -> Any:
    return np.array(x.numel(), np.int64)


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


def _moving(function: Operator) -> Operator:
    """For an operator that only moves elements: NumPy does it to their positions, with 0 for padding."""

    def apply(x: Tensor, *inputs: Any, **attributes: Any) -> Any:
        positions = function(np.arange(1, x.numel() + 1).reshape(x.shape), *map(known, inputs), **attributes)
        return F.pad(x.flatten(), (1, 0))[tensor(positions)]

    return apply


def _depth_to_space(x: Any, blocksize: int, mode: str = "DCR") -> Any:
    n, c, h, w = x.shape
    split = (blocksize, blocksize, -1) if mode == "DCR" else (-1, blocksize, blocksize)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    return x.reshape(n, *split, h, w).transpose(order).reshape(n, c // blocksize**2, h * blocksize, w * blocksize)


def _space_to_depth(x: Any, blocksize: int) -> Any:
    n, _, h, w = x.shape
    split = x.reshape(n, -1, h // blocksize, blocksize, w // blocksize, blocksize)
    return split.transpose(0, 3, 5, 1, 2, 4).reshape(n, -1, h // blocksize, w // blocksize)


OPERATORS["DepthToSpace"] = _moving(_depth_to_space)
OPERATORS["SpaceToDepth"] = _moving(_space_to_depth)
OPERATORS["Trilu"] = _moving(lambda x, k=0, upper=1: (np.triu if upper else np.tril)(x, k or 0))


@defines("Reshape")
def _reshape(x: Tensor, shape: Any, allowzero: int = 0) -> Tensor:
    return x.reshape([size or (0 if allowzero else x.shape[axis]) for axis, size in enumerate(known(shape))])


@defines("Squeeze")
def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(known(axes))


@defines("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), known(axes)).shape)


@defines("Expand")
def _expand(x: Tensor, shape: Any) -> Tensor:
    return x.expand(np.broadcast_shapes(x.shape, known(shape)))


@defines("Tile")
def _tile(x: Tensor, repeats: Any) -> Tensor:
    return x.repeat(known(repeats))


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
            filler = filler if isinstance(filler, Tensor) else float(np.ravel(filler)[0])
            # A negative pad may cut into what the other end adds.
            grown = F.pad((x - filler).movedim(axis, -1), (max(before, 0), max(after, 0)))
            x = F.pad(grown, (min(before, 0), min(after, 0))).movedim(-1, axis).add(filler).to(x.dtype)
        elif before or after:
            x = x.index_select(axis, tensor(np.pad(np.arange(x.shape[axis]), (before, after), mode)))
    return x
