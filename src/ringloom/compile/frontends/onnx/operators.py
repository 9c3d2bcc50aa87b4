"""The operators of `ai.onnx`, in PyTorch.

Each takes a node's inputs in order and its attributes by name, so what has moved from an attribute to an input between
two opsets needs no case of its own. An attribute that a function does not take gets the node refused.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.errors import CaptureError

Operator = Callable[..., Any]
OPERATORS: dict[str, Operator] = {}


def defines(names: str) -> Callable[[Operator], Operator]:
    return lambda function: OPERATORS.update(dict.fromkeys(names.split(), function)) or function


def tensor(x: Any) -> Any:
    """A constant as a tensor. PyTorch computes with few unsigned types, so those widen."""
    if not isinstance(x, np.ndarray | np.generic):
        return x
    if x.dtype.kind not in "biuf":
        raise CaptureError(f"it meets a constant of the type {x.dtype}")
    return torch.from_numpy(np.array(x, np.int64 if x.dtype.kind == "u" and x.itemsize > 1 else x.dtype))


def known(x: Any) -> Any:
    """An input that sets a shape or an option, as Python numbers."""
    if isinstance(x, Tensor):
        raise CaptureError("an input that sets a shape or an option depends on the data; make it an initializer")
    return x.tolist() if isinstance(x, np.ndarray | np.generic) else x


def dtype_of(number: int) -> torch.dtype:
    dtype: torch.dtype = tensor(np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(number))).dtype
    return dtype


def _on_tensors(function: Operator) -> Operator:
    return functools.wraps(function)(lambda *inputs, **attributes: function(*map(tensor, inputs), **attributes))


def _folding(function: Operator) -> Operator:
    return lambda *inputs: functools.reduce(function, inputs)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc")


def _product(x: Tensor, y: Tensor) -> Tensor:
    common = torch.promote_types(x.dtype, y.dtype)
    return x.to(common) @ y.to(common)


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    product = _product(a.T if transA else a, b.T if transB else b) * alpha
    return product if c is None else product + c * beta


def _normalize_layer(
    x: Tensor, scale: Tensor, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    axes = list(range(axis % x.ndim, x.ndim))
    y = F.layer_norm(x, x.shape[axes[0] :], eps=epsilon) * scale
    return (
        y if bias is None else y + bias,
        x.mean(axes, True),
        (x.var(axes, correction=0, keepdim=True) + epsilon).rsqrt(),
    )


def _normalize_batch(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        raise CaptureError("it is in training mode; export the model for inference")
    return F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


_NAMED = "Abs Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Neg Reciprocal Relu Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
_ON_TENSORS: dict[str, Operator] = {
    **{name: getattr(torch, name.lower()) for name in _NAMED.split()},
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Pow": lambda x, y: (x**y).to(x.dtype),
    "Sum": _folding(operator.add),
    "Mean": lambda *inputs: sum(inputs) / len(inputs),
    "Max": _folding(torch.maximum),
    "Min": _folding(torch.minimum),
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Equal": operator.eq,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "Not": operator.invert,
    "Where": torch.where,
    "MatMul": _product,
    "Gemm": _gemm,
    "Einsum": lambda *inputs, equation: torch.einsum(equation, *inputs),
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Mish": F.mish,
    "HardSwish": F.hardswish,
    "Swish": lambda x, alpha=1.0: x * (alpha * x).sigmoid(),
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Celu": lambda x, alpha=1.0: F.celu(x, alpha),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * F.elu(x, alpha),
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: x.relu() - slope * (-x).relu(),
    "ThresholdedRelu": lambda x, alpha=1.0: x * (x > alpha),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "Shrink": lambda x, bias=0.0, lambd=0.5: (x - bias) * (x > lambd) + (x + bias) * (x < -lambd),
    "LayerNormalization": _normalize_layer,
    "BatchNormalization": _normalize_batch,
    "RMSNormalization": lambda x, scale, axis=-1, epsilon=1e-5, stash_type=1: (
        F.rms_norm(x, x.shape[axis:], eps=epsilon) * scale
    ),
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.group_norm(x, x.shape[1], scale, bias, epsilon),
    "GroupNormalization": lambda x, scale, bias, *, num_groups, epsilon=1e-5, stash_type=1: F.group_norm(
        x, num_groups, scale, bias, epsilon
    ),
    "LpNormalization": lambda x, axis=-1, p=2: F.normalize(x, p, axis),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), True),
    "Identity": lambda x: x,
    "Cast": lambda x, to, saturate=1, round_mode="up": x.to(dtype_of(to)),
    "CastLike": lambda x, like, saturate=1, round_mode="up": x.to(like.dtype),
    "Concat": lambda *inputs, axis: torch.cat(inputs, axis),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
    "CDist": lambda x, y, metric: (x[:, None] - y).square().sum(-1) ** {"sqeuclidean": 1, "euclidean": 0.5}[metric],
}
OPERATORS |= {name: _on_tensors(function) for name, function in _ON_TENSORS.items()}


@defines("Clip")
def _clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    low, high = (each if isinstance(each, Tensor) else known(each) for each in (min, max))
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        return _clip(_clip(x, low), None, high) if low is not None is not high else tensor(x).clamp(low, high)
    return x if low is None is high else x.clamp(low, high)


@defines("Dropout")
def _dropout(x: Tensor, ratio: Any = None, training_mode: Any = False, seed: int = 0) -> Any:
    if known(training_mode):
        raise CaptureError("it is in training mode, and so random; export the model for inference")
    return x, np.ones(x.shape, bool)


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Operator:
    def apply(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return apply


OPERATORS["Softmax"], OPERATORS["LogSoftmax"] = _along_axis(torch.softmax), _along_axis(torch.log_softmax)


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
    "LogSumExp": torch.logsumexp,
}
OPERATORS |= {f"Reduce{name}": _reduction(function) for name, function in _REDUCTIONS.items()}


def _extreme(function: Callable[..., Tensor]) -> Operator:
    def apply(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return apply


OPERATORS["ArgMax"], OPERATORS["ArgMin"] = _extreme(torch.argmax), _extreme(torch.argmin)


@defines("TopK")
def _topk(x: Tensor, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    return tuple(x.topk(int(np.ravel(known(k))[0]), axis, bool(largest)))


@defines("CumSum")
def _cumsum(x: Tensor, axis: Any, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = int(np.ravel(known(axis))[0])
    total = x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)
    return (total - x if exclusive else total).to(x.dtype)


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
    marks = F.one_hot(indices.long(), int(np.ravel(known(depth))[0]))
    return (marks * (on - off) + off).movedim(-1, axis)


def _moving(function: Operator) -> Operator:
    """For an operator that only moves elements: NumPy does it to their positions, with 0 for padding."""

    def apply(x: Tensor, *inputs: Any, **attributes: Any) -> Any:
        positions = function(np.arange(1, x.numel() + 1).reshape(x.shape), *map(known, inputs), **attributes)
        return F.pad(x.flatten(), (1, 0))[tensor(positions)]

    return apply


def _blocks(x: Any, blocksize: int, mode: str = "DCR") -> Any:
    n, c, h, w = x.shape
    split, order = (
        ((blocksize, blocksize, -1), (0, 3, 4, 1, 5, 2))
        if mode == "DCR"
        else ((-1, blocksize, blocksize), (0, 1, 4, 2, 5, 3))
    )
    return x.reshape(n, *split, h, w).transpose(order).reshape(n, c // blocksize**2, h * blocksize, w * blocksize)


def _depth(x: Any, blocksize: int) -> Any:
    n, _, h, w = x.shape
    split = x.reshape(n, -1, h // blocksize, blocksize, w // blocksize, blocksize)
    return split.transpose(0, 3, 5, 1, 2, 4).reshape(n, -1, h // blocksize, w // blocksize)


OPERATORS["DepthToSpace"], OPERATORS["SpaceToDepth"] = _moving(_blocks), _moving(_depth)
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
def _pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Tensor:
    axes, filler = known(axes) or range(x.ndim), 0 if value is None else value
    for axis, before, after in zip(axes, known(pads), known(pads)[len(axes) :], strict=False):
        if mode == "constant" and (before or after):
            filler = filler if isinstance(filler, Tensor) else float(np.ravel(filler)[0])
            x = F.pad((x - filler).movedim(axis, -1), (before, after)).movedim(-1, axis).add(filler).to(x.dtype)
        elif before or after:
            x = x.index_select(axis, tensor(np.pad(np.arange(x.shape[axis]), (before, after), mode)))  # type: ignore[call-overload]
    return x


def _padding(
    x: Tensor, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Any, auto_pad: str
) -> list[tuple[int, int]]:
    """Before and after each spatial axis."""
    if not auto_pad.startswith("SAME"):
        return list(zip(pads, pads[len(kernel) :], strict=False)) if pads else [(0, 0)] * len(kernel)
    sizes = zip(x.shape[2:], kernel, strides, dilations, strict=True)
    totals = [max((-(-size // step) - 1) * step + (taps - 1) * gap + 1 - size, 0) for size, taps, step, gap in sizes]
    return [(total // 2, total - total // 2)[:: 1 if auto_pad == "SAME_UPPER" else -1] for total in totals]  # type: ignore[misc]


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
    x, weight, ones = tensor(x), tensor(weight), [1] * (weight.ndim - 2)
    sides = _padding(x, weight.shape[2:], strides or ones, dilations or ones, pads, auto_pad)
    if any(before != after for before, after in sides):
        x, sides = F.pad(x, [size for side in reversed(sides) for size in side]), [(0, 0)] * len(ones)
    function = (F.conv1d, F.conv2d, F.conv3d)[len(ones) - 1]
    return function(x, weight, tensor(bias), strides or 1, [before for before, _ in sides], dilations or 1, group)


@defines("ConvTranspose")
def _convolve_back(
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
    return _pad(y, [-size for size in pads], axes=range(2, y.ndim)) if pads else y


def _windows(
    x: Tensor,
    kernel_shape: Any,
    auto_pad: str = "",
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    """For each spatial axis, the position of each tap of each window, and the positions that count as padding."""
    ones = [1] * len(kernel_shape)
    settings = kernel_shape, strides or ones, dilations or ones
    for axis, (taps, step, gap, (before, after)) in enumerate(
        zip(*settings, _padding(x, *settings, pads, auto_pad), strict=True), 2
    ):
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


def _tournament(xs: Sequence[Tensor]) -> Tensor:
    half = len(xs) // 2
    return torch.maximum(_tournament(xs[:half]), _tournament(xs[half:])) if half else xs[0]


def _recurrence(cell: Callable[..., Sequence[Tensor]], states: int) -> Operator:
    """`cell` takes the input's share of the gates, the recurrent weights and biases, and the states."""

    def apply(
        x: Any,
        w: Any,
        r: Any,
        b: Any = None,
        lengths: Any = None,
        *initial: Any,
        hidden_size: int,
        direction: str = "forward",
        layout: int = 0,
        **options: Any,
    ) -> Any:
        if lengths is not None or len(initial) > states:
            raise CaptureError("it has sequence lengths or peepholes")
        x, w, r, b, *initial = map(tensor, (x, w, r, b, *initial, *[None] * (states - len(initial))))  # type: ignore[assignment]
        x, *initial = (each.transpose(0, 1) if layout and each is not None else each for each in (x, *initial))  # type: ignore[assignment]
        runs = []
        for side in range(len(w)):
            first, second = (w.new_zeros(2 * w.shape[1]) if b is None else b[side]).chunk(2)
            state: Sequence[Tensor] = [x.new_zeros(x.shape[1], hidden_size) if s is None else s[side] for s in initial]
            order, seen = -1 if side or direction == "reverse" else 1, []
            for gates in F.linear(x, w[side], first).unbind()[::order]:
                seen.append((state := cell(gates, r[side], second, *state, **options))[0])
            runs.append((torch.stack(seen[::order]), *state))
        y, *last = (torch.stack(each, int(not at)) for at, each in enumerate(zip(*runs, strict=True)))
        return (y.permute(2, 0, 1, 3), *(each.transpose(0, 1) for each in last)) if layout else (y, *last)

    return apply


def _lstm(gates: Tensor, r: Tensor, bias: Tensor, h: Tensor, c: Tensor) -> Sequence[Tensor]:
    i, o, f, g = (gates + F.linear(h, r, bias)).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru(gates: Tensor, r: Tensor, bias: Tensor, h: Tensor, linear_before_reset: int = 0) -> Sequence[Tensor]:
    given, own = gates.chunk(3, -1), F.linear(h, r, bias).chunk(3, -1)
    update, reset = (given[0] + own[0]).sigmoid(), (given[1] + own[1]).sigmoid()
    recurrent = reset * own[2] if linear_before_reset else F.linear(reset * h, r.chunk(3)[2], bias.chunk(3)[2])
    return [torch.lerp((given[2] + recurrent).tanh(), h, update)]


OPERATORS["RNN"] = _recurrence(lambda gates, r, bias, h: [(gates + F.linear(h, r, bias)).tanh()], 1)
OPERATORS["GRU"], OPERATORS["LSTM"] = _recurrence(_gru, 1), _recurrence(_lstm, 2)
