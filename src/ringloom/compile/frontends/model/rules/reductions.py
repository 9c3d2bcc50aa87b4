"""Rules for calls that reduce over axes: sums, moments, norms, extremes and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ringloom.compile.frontends.model.digit_comparison import ones_at
from ringloom.compile.frontends.model.empty_rows import EmptyRow, softmax_with_empty_rows
from ringloom.compile.frontends.model.pieces import numbered
from ringloom.compile.frontends.model.rules.elementwise import absolute, maximum, minimum
from ringloom.compile.frontends.model.rules.masks import without_mask
from ringloom.compile.frontends.model.rules.order import extreme_index
from ringloom.compile.frontends.model.rules.table import Call, Unsupported, Value, rule
from ringloom.compile.tensor.emitter import Traced, is_secret
from ringloom.compile.tensor.maps.constructors import compact
from ringloom.ir.rewriting import definer

# Up to this length a running sum is one matrix; past it, one within blocks and one across them.
_CUMSUM_BLOCK = 256


def _axes(call: Call, x: Value) -> list[int]:
    """The axes that a call reduces. ATen names them `dim`, and the primitives of a decomposition `dims`."""
    dim = call.named.get("dim", call.named.get("dims"))
    given = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(axis % x.ndim for axis in given) if x.ndim else []


def _count(x: Value, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


@rule("sum nansum mean nanmean")
def _sum(call: Call, x: Traced, *args: Any, **kwargs: Any) -> Value:
    if call.result.dtype == torch.bool:
        raise Unsupported(f"{call.name} in torch.bool is not supported; use any")
    axes = _axes(call, x)
    return x.sum(axes).reshape(call.shape) / (_count(x, axes) if call.name.endswith("mean") else 1)


def centred(x: Traced, axes: Sequence[int]) -> tuple[Traced, Traced]:
    """x less its mean, and that mean. Centring first keeps a variance exact where the mean is large."""
    mean = x.mean(axes, keepdim=True)
    return x - mean, mean


@rule("var std var_mean std_mean")
def _moments(call: Call, x: Traced, *args: Any, **kwargs: Any) -> Value:
    named = call.named
    axes, correction = _axes(call, x), named.get("correction", named.get("unbiased"))
    freedom = _count(x, axes) - (1 if correction is None else correction)
    if freedom <= 0:
        raise Unsupported(f"{call.name} of so few values is undefined")
    deviation, mean = centred(x, axes)
    spread = (deviation * deviation).sum(axes, bool(named.get("keepdim"))) / freedom
    spread = spread**0.5 if call.name.startswith("std") else spread
    return (spread, mean.reshape(spread.shape)) if call.name.endswith("mean") else spread


def fold(x: Traced, axes: Sequence[int], combine: Callable[[Traced, Traced], Traced], overlap: bool = True) -> Traced:
    """Reduces the axes to length 1 by combining halves.

    An odd length is made even by using one element twice, which suits a maximum, or without `overlap` by a 1, which
    suits a product.
    """
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    numbers = numbered(x).permute(*kept, *axes) if x.ndim else torch.tensor(0)
    result = fold_gathered(x, numbers.reshape(*(x.shape[axis] for axis in kept), -1), combine, overlap)
    return result.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def fold_gathered(
    x: Traced, source: torch.Tensor, combine: Callable[[Traced, Traced], Traced], overlap: bool = True
) -> Traced:
    """Combines the elements of `x` at the positions along the last axis of `source`."""
    while (length := source.shape[-1]) > 1:
        half = (length + 1) // 2
        second = source[..., -half:].clone()
        if length % 2 and not overlap:
            second[..., 0] = -1
        x = combine(x.gather(source[..., :half]), x.gather(second) + (second < 0))
        source = numbered(x)
    return x.gather(source[..., 0])


def refuse_indices(call: Call) -> None:
    if any(user.args[1] == 1 and user.users for user in call.node.users):
        raise Unsupported(f"the indices of {call.name} are not supported on encrypted data; use unfold and argmax")


@rule("amax amin max min")
def _extreme(call: Call, x: Value, *args: Any, **kwargs: Any) -> Value:
    named = call.named
    combine = maximum if call.name.endswith("max") else minimum
    if "other" in named:
        return combine(x, named["other"])
    result = fold(x, _axes(call, x), combine)
    if isinstance(call.result, torch.Tensor):
        return result.reshape(call.shape)
    index = extreme_index(x, named["dim"], call.name.endswith("max"))
    return result.reshape(call.result[0].shape), index.reshape(call.result[1].shape)


@rule("aminmax")
def _extremes(call: Call, x: Traced, *args: Any, **kwargs: Any) -> Value:
    return [fold(x, _axes(call, x), combine).reshape(call.result[0].shape) for combine in (minimum, maximum)]


@rule("prod all any")
def _product(call: Call, x: Traced, *args: Any, **kwargs: Any) -> Value:
    if call.name != "prod" and call.dtypes[0] != torch.bool:
        raise Unsupported(f"{call.name} needs a Boolean operand here; compare first")
    result = fold(1 - x if call.name == "any" else x, _axes(call, x), Traced.__mul__, overlap=False)
    return (1 - result if call.name == "any" else result).reshape(call.shape)


@rule("linalg_vector_norm norm")
def _norm(call: Call, x: Traced, *args: Any, **kwargs: Any) -> Value:
    named = call.named
    order, axes = named.get("ord", named.get("p")), _axes(call, x)
    order = 2 if order is None else order
    if math.isinf(order):
        return fold(absolute(x), axes, maximum if order > 0 else minimum).reshape(call.shape)
    if order <= 0:
        raise Unsupported(f"a norm of order {order} is not supported")
    return ((x if order % 2 == 0 else absolute(x)) ** order).sum(axes).reshape(call.shape) ** (1 / order)


def inverse_norm(x: Value, axes: Sequence[int], eps: float) -> Value:
    """1 / max(‖x‖, eps), as one function of the sum of squares."""
    return maximum((x * x).sum(axes, True), eps * eps) ** -0.5


@rule("cosine_similarity")
def _cosine_similarity(call: Call, x: Value, y: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    shape = torch.broadcast_shapes(x.shape, y.shape, (1,))
    x, y = (v.reshape((1,) * (len(shape) - v.ndim) + tuple(v.shape)) for v in (x, y))
    axis = dim % len(shape)
    x, y = (v.expand([shape[a] if a == axis else size for a, size in enumerate(v.shape)]) for v in (x, y))
    cosine = (x * y).sum([axis], True) * (inverse_norm(x, [axis], eps) * inverse_norm(y, [axis], eps))
    return cosine.within(-1, 1).reshape(call.shape)


@rule("cumsum")
def _cumsum(call: Call, x: Traced, dim: int, dtype: object = None) -> Value:
    return running_sum(x, dim % x.ndim) if x.ndim else x


def running_sum(x: Traced, axis: int) -> Traced:
    length = x.shape[axis]
    if length <= _CUMSUM_BLOCK:
        return x.along({axis: ones_at((length, length), *torch.tril_indices(length, length))})
    width, index = _CUMSUM_BLOCK // 8, torch.arange(length)
    rows, offsets = (torch.arange(width) <= index[:, None] % width).nonzero(as_tuple=True)
    within = x.along({axis: ones_at((length, length), rows, rows // width * width + offsets)})
    blocks = -(-length // width)
    totals = running_sum(x.along({axis: ones_at((blocks, length), index // width, index)}), axis)
    return within + totals.along({axis: ones_at((length, blocks), index[width:], index[width:] // width - 1)})


def softmax(x: Traced, axis: int, dtype: torch.dtype | None = None) -> tuple[Traced, Traced]:
    """The softmax along an axis, and the logarithm of its denominator.

    Given the `dtype` of the scores, a row that is masked entirely has PyTorch's shares, and no meaningful logarithm.
    """
    scores, mask, _ = found = without_mask(x)
    kind = None if mask is None or dtype is None else found.empty_row(dtype)
    if not is_secret(scores):
        scores = mask * 0.0 + scores
    scores, axis = scores.expand(x.shape), axis % x.ndim
    if isinstance(mask, torch.Tensor) and (empty := 1 - compact(mask.expand(x.shape).amax(axis, True))).any():
        if kind is None or kind is EmptyRow.UNKNOWN:
            raise Unsupported("softmax has a row that is masked entirely, and so undefined")
        return softmax_with_empty_rows(scores, axis, mask, empty, kind)
    shares, logarithm = scores.softmax(axis, torch.ones(()) if mask is None else mask)
    if isinstance(mask, Traced) and kind is not None:
        x.emitter.empty_rows[definer(shares.value)] = kind
    return shares, logarithm


@rule("softmax _softmax _safe_softmax")
def _softmax(call: Call, x: Traced, dim: int, *args: Any, **kwargs: Any) -> Value:
    if x.ndim and (x.shape[dim] > 1 or call.name == "_safe_softmax"):
        return softmax(x, dim, call.dtypes[0])[0]
    return torch.ones((), dtype=torch.float64)


@rule("log_softmax _log_softmax")
def _log_softmax(call: Call, x: Traced, dim: int, *args: Any, **kwargs: Any) -> Value:
    return x - softmax(x, dim)[1] if x.ndim and x.shape[dim] > 1 else torch.zeros((), dtype=torch.float64)


@rule("logsumexp")
def _logsumexp(call: Call, x: Traced, dim: Sequence[int], keepdim: bool = False) -> Value:
    axes = _axes(call, x)
    if len(axes) != 1:
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        x = x.permute(kept + axes).reshape((*call.shape, _count(x, axes)))
        axes = [-1]
    return (softmax(x, axes[0])[1] if x.shape[axes[0]] > 1 else x).reshape(call.shape)
