"""Rules for the layers that slide a window: convolution, pooling and upsampling."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.compile.frontends.model.pieces import numbered
from ringloom.compile.frontends.model.rules.elementwise import before_relu, maximum
from ringloom.compile.frontends.model.rules.probing import probe_linear
from ringloom.compile.frontends.model.rules.products import contract
from ringloom.compile.frontends.model.rules.reductions import fold_gathered, refuse_indices
from ringloom.compile.frontends.model.rules.table import Call, Unsupported, Value, rule
from ringloom.compile.tensor.emitter import Traced, is_secret
from ringloom.compile.tensor.maps.blocks import Block, Convolution, Dense, Identity, Sparse
from ringloom.compile.tensor.maps.constructors import make_map
from ringloom.compile.tensor.maps.linear_map import Factor, Stride

# A pooling's matrix is found from this many unit vectors at a time.
_PROBES = 256


def _pair(values: int | Sequence[int], rank: int, filler: int) -> tuple[int, int]:
    """A setting for height and width. One spatial axis is the width."""
    given = [values] if isinstance(values, int) else list(values)
    height, width = [filler, *(given * rank if len(given) == 1 else given)][-2:]
    return height, width


@rule("conv1d conv2d convolution _convolution conv_transpose1d conv_transpose2d")
def _convolution(call: Call, x: Value, weight: Value, bias: Value = None, *args: Any, **kwargs: Any) -> Value:
    named = call.named
    rank = weight.ndim - 2
    if rank > 2:
        return probe_linear(call)
    batch = tuple(x.shape[: -rank - 1])
    kernel = _pair(weight.shape[2:], rank, 1)
    size, after = _pair(x.shape[-rank:], rank, 1), _pair(call.shape[-rank:], rank, 1)
    stride, dilation = _pair(named["stride"], rank, 1), _pair(named["dilation"], rank, 1)
    padding = named["padding"]
    if isinstance(padding, str):
        reach = [0 if padding == "valid" else step * (taps - 1) for step, taps in zip(dilation, kernel, strict=True)]
        padding = reach[0] // 2, reach[1] // 2
        if reach[0] % 2 or reach[1] % 2:
            x = _take(x, F.pad(numbered(x), (0, reach[1] % 2, 0, reach[0] % 2)[: 2 * rank], value=-1))
            size = _pair(x.shape[-rank:], rank, 1)
    else:
        padding = _pair(padding, rank, 0)
    weight = weight.reshape((*weight.shape[:2], *kernel))
    transposed = named.get("transposed") or "transpose" in call.name
    if is_secret(x) and isinstance(weight, Tensor):
        block: Block = Convolution(weight, after if transposed else size, stride, padding, dilation, named["groups"])
        if transposed:
            block = _transposed(block, size)
        factors = [Factor((axis,), (axis,), Identity(length)) for axis, length in enumerate(batch)]
        axes = tuple(range(len(batch), x.ndim))
        strides = [] if transposed else [Stride(axis, axis, stride[axis - x.ndim]) for axis in axes[1:]]
        result = x.linear(make_map(x.shape, call.shape, [*factors, Factor(axes, axes, block)], strides=strides))
    elif transposed:
        raise Unsupported("a transposed convolution needs an encrypted input and weights that are known at build")
    else:
        groups = named["groups"]
        numbers = torch.arange(1.0, math.prod(x.shape) + 1, dtype=torch.float64).reshape(-1, x.shape[-rank - 1], *size)
        source = F.unfold(numbers, kernel, dilation, padding, stride).long() - 1
        patches = _take(x, source.reshape(len(source), groups, -1, source.shape[-1]))
        filters = weight.reshape((groups, weight.shape[0] // groups, patches.shape[2]))
        result = contract(patches, "ngkp", filters, "gok", "ngop").reshape(call.shape)
    return result if bias is None else result + bias.reshape((bias.shape[0], *[1] * rank))


def _take(x: Value, source: Tensor) -> Value:
    return x.gather(source) if isinstance(x, Traced) else x.flatten()[source] * (source >= 0)


def _transposed(forward: Any, size: tuple[int, int]) -> Sparse:
    """The transpose of a convolution, cut to the given size where output padding has let it grow."""
    channels, height, width = forward.output_shape
    rows, columns, values = forward.entries()
    channel, y, x = rows // (height * width), rows // width % height, rows % width
    kept = (y < size[0]) & (x < size[1])
    sources = (channel * size[0] + y) * size[1] + x
    return Sparse((forward.shape[1], channels * math.prod(size)), columns[kept], sources[kept], values[kept])


@rule(
    """
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_avg_pool3d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    """
)
def _separable(call: Call, x: Traced, *args: Any, **kwargs: Any) -> Value:
    """A linear call that acts on each spatial axis apart. Its response to lines of ones gives each axis's matrix."""
    if not call.result.is_floating_point():
        raise Unsupported(f"{call.name} on integers rounds, which encrypted data cannot; convert to float first")
    rank = int(call.name[-2])
    size = x.shape[-rank:]

    def respond(images: Tensor) -> Tensor:
        return call.op(images[:, None], *args, **kwargs)[:, 0]

    flat = respond(torch.ones((1, *size), dtype=torch.float64))[0]
    peak = torch.unravel_index(flat.argmax(), flat.shape)
    blocks: dict[int, Block] = {}
    for axis, length in enumerate(size):
        line = tuple(slice(None) if a == axis else int(peak[a]) for a in range(rank))
        parts = []
        for chosen in torch.arange(length).split(_PROBES):
            probes = F.one_hot(chosen, length).double().reshape(-1, *(length if a == axis else 1 for a in range(rank)))
            columns, rows, values = Dense(respond(probes.expand(-1, *size))[(slice(None), *line)]).entries()
            parts.append((rows, columns + chosen[0], values / flat.max()))
        blocks[x.ndim - rank + axis] = Sparse((flat.shape[axis], length), *map(torch.cat, zip(*parts, strict=True)))
    return x.along(blocks) * flat.max()


@rule("max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices")
@rule("adaptive_max_pool1d adaptive_max_pool2d")
def _max_pool(call: Call, x: Traced, *args: Any, **kwargs: Any) -> Value:
    """A tournament along each spatial axis in turn."""
    alone = isinstance(call.result, Tensor)
    if not alone:
        refuse_indices(call)
    # The maximum commutes with a ReLU, which then has only the pooled values to work on.
    operand = before_relu(x)
    x, is_rectified = operand, operand is not x
    named = call.named
    shape = (call.result if alone else call.result[0]).shape
    rank = int(call.name.removesuffix("_with_indices")[-2])
    for axis in range(-1, -rank - 1, -1):
        outputs, length = torch.arange(shape[axis])[:, None], x.shape[axis]
        if "kernel_size" in named:
            kernel = named["kernel_size"]
            settings = kernel, named["stride"] or kernel, named["padding"], named["dilation"]
            taps, stride, padding, dilation = (([v] * 3 if isinstance(v, int) else list(v) * 3)[axis] for v in settings)
            first, end = 0, length
            window = outputs * stride - padding + torch.arange(taps) * dilation
        else:
            first, end = outputs * length // shape[axis], -(-(outputs + 1) * length // shape[axis])
            window = first + torch.arange(int((end - first).max()))
        inside = (window >= first) & (window < end)
        # A tap outside the window repeats one inside, which leaves the maximum as it is.
        window = window.where(inside, window.gather(1, inside.int().argmax(1, keepdim=True)))
        source = numbered(x).movedim(axis, -1)[..., window].movedim(-2, axis - 1)
        if source.shape[-1] == 3:
            # A tournament would compare the middle tap twice.
            x = reduce(maximum, [x.gather(tap) for tap in source.unbind(-1)])
        else:
            x = fold_gathered(x, source, maximum)
    x = x.apply("relu") if is_rectified else x
    return x if alone else (x, None)
