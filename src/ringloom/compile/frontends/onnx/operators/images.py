"""The operators on images: convolution, pooling and resampling."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.compile.frontends.onnx.operators.rearrangements import pad
from ringloom.compile.frontends.onnx.operators.table import (
    OPERATORS,
    Operator,
    defines,
    fixed,
    known,
    on_tensors,
    tensor,
    times_along,
    widened,
)
from ringloom.support.errors import CaptureError


def _padding(
    x: Tensor, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Any, auto_pad: str
) -> list[tuple[int, int]]:
    """The padding before and after each spatial axis."""
    if not auto_pad.startswith("SAME"):
        return list(zip(pads, pads[len(kernel) :], strict=False)) if pads else [(0, 0)] * len(kernel)
    if any(gap > 1 and taps > 1 for gap, taps in zip(dilations, kernel, strict=True)):
        raise CaptureError(f"onnxruntime does not pad a dilated window as {auto_pad} says; give the node its pads")
    sizes = zip(x.shape[2:], kernel, strides, dilations, strict=True)
    totals = [max((-(-size // step) - 1) * step + (taps - 1) * gap + 1 - size, 0) for size, taps, step, gap in sizes]
    return _halved(totals, auto_pad)


def _halved(totals: Sequence[int], auto_pad: str) -> list[tuple[int, int]]:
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
    auto_pad: str = "",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[weight.ndim - 3]
    count = weight.ndim - 2
    y = function(tensor(x), tensor(weight), None, strides or 1, 0, 0, group, dilations or 1)
    extra = np.array(output_padding or [0] * count)
    before, after = np.reshape(pads or [0] * 2 * count, (2, count))
    if output_shape or auto_pad.startswith("SAME"):
        sizes = output_shape[-count:] if output_shape else np.multiply(x.shape[2:], strides or 1)
        full = extra + y.shape[2:]
        before = np.array(_halved(np.maximum(full - sizes, 0), auto_pad))[:, 0]
        after = full - sizes - before
    y = pad(y, np.concatenate([-before, extra - after]), axes=range(2, y.ndim))
    return y if bias is None else y + tensor(bias).reshape(-1, *[1] * count)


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


def _pooled(x: Tensor, divisor: Callable[[Any, Any], Any], attributes: dict[str, Any]) -> Tensor:
    """Sums each window. `divisor` takes the counts of its taps inside x, and inside x and its padding."""
    for axis, taps, end in list(_windows(x, **attributes)):
        matrix = (taps[..., None] == np.arange(x.shape[axis])).sum(1)
        x = times_along(x, axis, matrix / divisor(matrix.sum(1, keepdims=True), (taps < end).sum(1, keepdims=True)))
    return x


@defines("AveragePool")
def _average(x: Tensor, count_include_pad: int = 0, **attributes: Any) -> Tensor:
    return _pooled(x, lambda inside, padded: padded if count_include_pad else inside, attributes)


def _magnitudes(x: Tensor, p: float) -> Tensor:
    """|x|^p"""
    return (x.abs() if p % 2 else x) ** p


@defines("LpPool")
def _norm(x: Tensor, p: float = 2, **attributes: Any) -> Tensor:
    return _pooled(_magnitudes(x, p), lambda inside, padded: 1, attributes) ** (1 / p)


@defines("LRN")
def _normalize_locally(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Tensor:
    offsets = np.arange(x.shape[1]) - np.arange(x.shape[1])[:, None]
    window = (offsets >= -((size - 1) // 2)) & (offsets <= size // 2)
    return (x * (bias + times_along(widened(x).square(), 1, window * alpha / size)) ** -beta).to(x.dtype)


@defines("Col2Im")
def _fold(x: Tensor, image_shape: Any, block_shape: Any, **attributes: Any) -> Tensor:
    """Adds each tap of each window to its place in the image, one axis at a time."""
    image, block = known(image_shape), known(block_shape)
    windows = list(_windows(x.new_empty(1, 1, *image), block, **attributes))
    x = x.reshape(len(x), -1, *block, *(len(taps) for _, taps, _ in windows))
    for done, (size, (_, taps, _)) in enumerate(zip(image, windows, strict=True)):
        x = x.movedim((2 + len(image) - done, 2), (-2, -1)).flatten(-2)
        x = times_along(x, -1, taps.ravel() == np.arange(size)[:, None])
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
OPERATORS["GlobalLpPool"] = lambda x, p=2: _magnitudes(x, p).sum(list(range(2, x.ndim)), True) ** (1 / p)
OPERATORS["GlobalMaxPool"] = on_tensors(lambda x: x.amax(list(range(2, x.ndim)), True))


def _tournament(xs: Sequence[Tensor]) -> Tensor:
    """The maximum of n tensors, in ⌈log₂ n⌉ rounds."""
    half = len(xs) // 2
    return torch.maximum(_tournament(xs[:half]), _tournament(xs[half:])) if half else xs[0]


@defines("Resize Upsample")
def _resize(x: Tensor, *settings: Any, on_arrays: Operator, mode: str = "nearest", **_: Any) -> Tensor:
    """Every mode is one matrix along each axis, and a constant outside a crop. The node itself shows those."""
    if mode != "nearest" and not x.is_floating_point():
        raise CaptureError("it interpolates whole numbers, and so rounds; cast them to floats first")
    shape, settings = x.shape, tuple(map(fixed, settings))

    def resized(values: Any) -> np.ndarray:
        return np.asarray(on_arrays(np.broadcast_to(values, shape).astype(np.float32), *settings))

    outside = resized(0)
    is_inside = resized(1) != outside
    inner = np.unravel_index(is_inside.argmax(), outside.shape)

    def along(axis: int, line: np.ndarray) -> np.ndarray:
        """What becomes of a line along the axis, where the input is constant along the others."""
        place = (*inner[:axis], slice(None), *inner[axis + 1 :])
        return np.where(is_inside[place], resized(line.reshape(-1, *[1] * (len(shape) - axis - 1)))[place], 0)

    for axis, size in enumerate(shape):
        ramp = np.arange(1, size + 1)
        moved = along(axis, ramp)
        if moved.shape == ramp.shape and np.allclose(moved, ramp, rtol=1e-6, atol=0):
            continue
        if mode == "nearest" and moved.all():
            x = x.index_select(axis, tensor(moved.astype(np.int64) - 1))
        else:
            x = times_along(x, axis, np.stack([along(axis, unit) for unit in np.eye(size)], 1))
    return x + tensor(outside).to(x.dtype) if outside.any() else x


@defines("GridSample")
@on_tensors
def _sample(
    x: Tensor, grid: Tensor, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid.to(x.dtype), mode, padding_mode, bool(align_corners))
