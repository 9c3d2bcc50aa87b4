"""The operators that work along axes: softmax, sums, extremes and their indices."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.compile.frontends.onnx.operators.rearrangements import pad
from ringloom.compile.frontends.onnx.operators.table import (
    OPERATORS,
    Operator,
    defines,
    known,
    known_integer,
    widened,
)


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Operator:
    """A softmax. Before opset 13 it spans all the axes from `axis` on."""

    def apply(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return apply


OPERATORS["Softmax"] = _along_axis(torch.softmax)
OPERATORS["LogSoftmax"] = _along_axis(torch.log_softmax)
OPERATORS["Hardmax"] = _along_axis(
    lambda x, axis: F.one_hot(x.argmax(axis), x.shape[axis]).movedim(-1, axis).to(x.dtype)
)


def _reduction(function: Callable[[Tensor, list[int]], Tensor]) -> Operator:
    def apply(x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not (axes := known(axes)) and noop_with_empty_axes:
            return function(x[None], [0])
        axes = sorted(axis % x.ndim for axis in axes or range(x.ndim))
        kept = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes]
        return function(x, axes).reshape(kept).to(x.dtype)

    return apply


_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "Sum": torch.sum,
    "Mean": torch.mean,
    "Max": torch.amax,
    "Min": torch.amin,
    "Prod": lambda x, axes: functools.reduce(torch.prod, reversed(axes), x),
    "L1": lambda x, axes: x.abs().sum(axes),
    "L2": lambda x, axes: torch.linalg.vector_norm(x, dim=axes),
    "SumSquare": lambda x, axes: x.square().sum(axes),
    "LogSum": lambda x, axes: x.sum(axes).log(),
    "LogSumExp": lambda x, axes: widened(x).logsumexp(axes),
}
OPERATORS.update({f"Reduce{name}": _reduction(function) for name, function in _REDUCTIONS.items()})


def _extreme(function: Callable[..., Tensor]) -> Operator:
    def apply(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return apply


OPERATORS["ArgMax"] = _extreme(torch.argmax)
OPERATORS["ArgMin"] = _extreme(torch.argmin)


@defines("TopK")
def _topk(x: Tensor, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    return tuple(x.topk(known_integer(k), axis, bool(largest)))


def _cumulative(function: Callable[[Tensor, int], Tensor], neutral: int) -> Operator:
    def apply(x: Tensor, axis: Any, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = known_integer(axis)
        if reverse:
            return apply(x.flip(axis), axis, exclusive).flip(axis)
        return function(pad(x, [1, -1], neutral, [axis]) if exclusive else x, axis).to(x.dtype)

    return apply


OPERATORS["CumSum"] = _cumulative(torch.cumsum, 0)
OPERATORS["CumProd"] = _cumulative(torch.cumprod, 1)
