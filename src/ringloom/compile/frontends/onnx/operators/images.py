"""The operators that slide a window: convolution and pooling."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.compile.frontends.onnx.operators.rearrangements import pad
from ringloom.compile.frontends.onnx.operators.table import OPERATORS, defines, on_tensors, tensor


def _padding(
    x: Tensor, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Any, auto_pad: str
) -> list[tuple[int, int]]:
    """The padding before and after each spatial axis."""
    if not auto_pad.startswith("SAME"):
        return list(zip(pads, pads[len(kernel) :], strict=False)) if pads else [(0, 0)] * len(kernel)
    sizes = zip(x.shape[2:], kernel, strides, dilations, strict=True)
    totals = [max((-(-size // step) - 1) * step + (taps - 1) * gap + 1 - size, 0) for size, taps, step, gap in sizes]
    halves = [(total // 2, total - total // 2) for total in totals]
    return halves if auto_pad == "SAME_UPPER" else [(more, less) for less, more in halves]


@defines("Conv")
def _convolve(
    x: Any,
    weight: Any,
    bias: Any = None,
    auto_pad: str = "",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    x, weight = tensor(x), tensor(weight)
    ones = [1] * (weight.ndim - 2)
    sides = _padding(x, weight.shape[2:], strides or ones, dilations or ones, pads, auto_pad)
    if any(before != after for before, after in sides):
        x = F.pad(x, [size for side in reversed(sides) for size in side])
        sides = [(0, 0)] * len(ones)
    function = (F.conv1d, F.conv2d, F.conv3d)[len(ones) - 1]
    return function(x, weight, tensor(bias), strides or 1, [before for before, _ in sides], dilations or 1, group)


@defines("ConvTranspose")
def _convolve_transposed(
    x: Any,
    weight: Any,
    bias: Any = None,
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[weight.ndim - 3]
    y = function(tensor(x), tensor(weight), tensor(bias), strides or 1, 0, output_padding or 0, group, dilations or 1)
    return pad(y, [-size for size in pads], axes=range(2, y.ndim)) if pads else y


def _windows(
    x: Tensor,
    kernel_shape: Any,
    auto_pad: str = "",
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    """Yields each spatial axis, the positions along it as [window, tap], and the position where its padding ends."""
    ones = [1] * len(kernel_shape)
    settings = kernel_shape, strides or ones, dilations or ones
    sides = _padding(x, *settings, pads, auto_pad)
    for axis, (taps, step, gap, (before, after)) in enumerate(zip(*settings, sides, strict=True), 2):
        room = x.shape[axis] + before + after - (taps - 1) * gap - 1
        starts = np.arange((-(-room // step) if ceil_mode else room // step) + 1) * step - before
        yield axis, starts[starts < x.shape[axis], None] + np.arange(taps) * gap, x.shape[axis] + after


@defines("AveragePool")
def _average(x: Tensor, count_include_pad: int = 0, **attributes: Any) -> Tensor:
    for axis, taps, end in list(_windows(x, **attributes)):
        matrix = (taps[..., None] == np.arange(x.shape[axis])).sum(1)
        matrix = matrix / ((taps < end).sum(1) if count_include_pad else matrix.sum(1))[:, None]
        x = F.linear(x.movedim(axis, -1), tensor(matrix).to(x.dtype)).movedim(-1, axis)
    return x


@defines("MaxPool")
def _maximum(x: Tensor, storage_order: int = 0, **attributes: Any) -> Tensor:
    for axis, taps, _ in list(_windows(x, **attributes)):
        # A tap in the padding repeats one inside, which leaves the maximum as it is.
        inside = (taps >= 0) & (taps < x.shape[axis])
        taps = np.where(inside, taps, np.take_along_axis(taps, inside.argmax(1)[:, None], 1))
        x = _tournament([x.index_select(axis, tensor(tap)) for tap in taps.T])
    return x


OPERATORS["GlobalAveragePool"] = on_tensors(lambda x: x.mean(list(range(2, x.ndim)), True))
OPERATORS["GlobalMaxPool"] = on_tensors(lambda x: x.amax(list(range(2, x.ndim)), True))


def _tournament(xs: Sequence[Tensor]) -> Tensor:
    """The maximum of n tensors, in ⌈log₂ n⌉ rounds."""
    half = len(xs) // 2
    return torch.maximum(_tournament(xs[:half]), _tournament(xs[half:])) if half else xs[0]
