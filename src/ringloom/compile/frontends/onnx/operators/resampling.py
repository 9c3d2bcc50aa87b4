"""The operators that sample an image at other places."""

from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ringloom.compile.frontends.onnx.operators.table import Operator, defines, fixed, on_tensors, tensor, times_along
from ringloom.support.errors import CaptureError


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
