"""Rules for the layers of networks: normalisation, attention and losses."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ringloom.compile.frontends.model.rules.elementwise import select
from ringloom.compile.frontends.model.rules.products import matmul
from ringloom.compile.frontends.model.rules.rearrangements import one_hot
from ringloom.compile.frontends.model.rules.reductions import centred, softmax
from ringloom.compile.frontends.model.rules.table import TRAINING, Call, Unsupported, Value, rule
from ringloom.compile.tensor.emitter import Traced, is_secret, tensor_type
from ringloom.ir.dialects.tensor import NormalizeOp


def _standardised(x: Traced, axes: Sequence[int], eps: float, centre: bool = True) -> tuple[Traced, Value, Traced]:
    """(x − mean) / deviation, the mean, and 1 / deviation."""
    if not is_secret(x):
        deviation, mean = centred(x, axes) if centre else (x, None)
        scale = ((deviation * deviation).mean(axes, keepdim=True) + eps) ** -0.5
        return deviation * scale, mean, scale
    types = [x.value.type, tensor_type([1 if axis in axes else size for axis, size in enumerate(x.shape)], True)]
    attributes = {"axes": tuple(axes), "epsilon": float(eps), "centre": centre}
    result, inverse = x.emitter.builder.create(NormalizeOp, [x.value], types, attributes).results
    return Traced(x.emitter, result), x.mean(axes, keepdim=True) if centre else None, Traced(x.emitter, inverse)


def _affine(x: Value, weight: Value, bias: Value, shape: Sequence[int]) -> Value:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


@rule("batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training", public=True)
@rule("_native_batch_norm_legit_functional _batch_norm_no_update _batch_norm_with_update instance_norm", public=True)
def _batch_norm(call: Call, x: Value, weight: Value, bias: Value, *args: Any, **kwargs: Any) -> Value:
    named, shape = call.named, (x.shape[1], *[1] * (x.ndim - 2))
    statistics: list[Value] = []
    if named.get("training") or named.get("use_input_stats") or call.name.endswith("with_update"):
        if named.get("running_mean") is not None:
            raise Unsupported(TRAINING.format("batch norm uses the statistics of the batch and updates its own"))
        axes = [*([] if call.name == "instance_norm" else [0]), *range(2, x.ndim)]
        x, *statistics = _standardised(x, axes, named["eps"])
    else:
        x = (x - named["running_mean"].reshape(shape)) * (named["running_var"].reshape(shape) + named["eps"]) ** -0.5
    result = _affine(x, weight, bias, shape)
    if isinstance(call.result, Tensor):
        return result
    unused = [torch.zeros(fake.shape) for fake in call.result[1 + len(statistics) :]]
    return result, *(each.reshape(shape[:1]) for each in statistics), *unused


@rule("layer_norm native_layer_norm rms_norm")
def _layer_norm(call: Call, x: Value, shape: Sequence[int], *args: Any, **kwargs: Any) -> Value:
    named = call.named
    eps = torch.finfo(torch.promote_types(call.dtypes[0], torch.float32)).eps if named["eps"] is None else named["eps"]
    x, mean, scale = _standardised(x, list(range(x.ndim - len(shape), x.ndim)), eps, centre=call.name != "rms_norm")
    result = _affine(x, named["weight"], named.get("bias"), shape)
    return result if isinstance(call.result, Tensor) else (result, mean, scale)


@rule("group_norm")
def _group_norm(call: Call, x: Value, groups: int, weight: Value = None, bias: Value = None, *args: Any) -> Value:
    if not is_secret(x):
        return NotImplemented
    grouped = x.reshape((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    result = _standardised(grouped, range(2, grouped.ndim), call.named["eps"])[0].reshape(x.shape)
    return _affine(result, weight, bias, (x.shape[1], *[1] * (x.ndim - 2)))


@rule("scaled_dot_product_attention")
def _attention(call: Call, query: Value, key: Value, value: Value, *args: Any, **kwargs: Any) -> Value:
    named = call.named
    if named.get("enable_gqa") or not (is_secret(query) or is_secret(key)):
        return NotImplemented
    scores = matmul(query, key.permute([*range(key.ndim - 2), key.ndim - 1, key.ndim - 2]))
    scores = scores * (query.shape[-1] ** -0.5 if named["scale"] is None else named["scale"])
    mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if named["is_causal"] else named["attn_mask"]
    if mask is not None:
        scores = (
            select(mask, scores, -math.inf) if named["is_causal"] or call.dtypes[3] == torch.bool else scores + mask
        )
    return matmul(softmax(scores, -1, call.dtypes[0])[0], value)


def reduced(loss: Value, reduction: int) -> Value:
    """ATen's reductions: 0 is none, 1 the mean and 2 the sum."""
    return loss if reduction == 0 else loss.sum(range(loss.ndim)) / (math.prod(loss.shape) if reduction == 1 else 1)


def class_weights(call: Call, scores: Value, labels: Value, weight: Value, ignore_index: int) -> tuple[Value, Value]:
    """The weight of each score in `nll_loss`, and the sum of all."""
    axis = min(1, scores.ndim - 1)
    classes = scores.shape[axis]
    hot = one_hot(labels, classes)
    if weight is not None or 0 <= ignore_index < classes:
        hot = hot * ((torch.arange(classes) != ignore_index) * (1.0 if weight is None else weight))
    elif is_secret(labels) and not call.indices.may_equal(labels, ignore_index):
        return _classes_to(hot, axis), float(math.prod(labels.shape))
    return _classes_to(hot, axis), hot.sum(list(range(hot.ndim)))


def _classes_to(hot: Value, axis: int) -> Value:
    return hot.permute([*range(axis), hot.ndim - 1, *range(axis, hot.ndim - 1)])


@rule("nll_loss nll_loss_nd nll_loss_forward nll_loss2d_forward")
def _nll_loss(
    call: Call, scores: Value, labels: Value, weight: Value = None, reduction: int = 1, ignore_index: int = -100
) -> Value:
    hot, total = class_weights(call, scores, labels, weight, ignore_index)
    loss = -(hot * scores).sum([min(1, scores.ndim - 1)] if reduction == 0 else list(range(scores.ndim)))
    loss = loss / total if reduction == 1 else loss
    if isinstance(call.result, Tensor):
        return loss
    return loss, torch.tensor(total) if isinstance(total, float) else total


@rule("cross_entropy_loss")
def _smoothed_cross_entropy(call: Call, scores: Value, labels: Value, *args: Any, **kwargs: Any) -> Value:
    """Each label that counts gives the share `label_smoothing` of its weight to all classes alike."""
    named, axis = call.named, min(1, scores.ndim - 1)
    if not (share := named["label_smoothing"]) or labels.ndim == scores.ndim or not is_secret(scores):
        return NotImplemented
    hot, total = class_weights(call, scores, labels, named["weight"], named["ignore_index"])
    counted = class_weights(call, scores, labels, None, named["ignore_index"])[0].sum([axis], True)
    each = torch.ones(scores.shape[axis], dtype=torch.float64) if named["weight"] is None else named["weight"]
    spread = each.reshape((each.shape[0], *[1] * (scores.ndim - 1 - axis))) * (share / each.shape[0])
    loss = ((softmax(scores, axis)[1] - scores) * (hot * (1 - share) + counted * spread)).sum([axis])
    return reduced(loss, 2) / total if named["reduction"] == 1 else reduced(loss, named["reduction"])


@rule("binary_cross_entropy_with_logits")
def _logistic_loss(
    call: Call, x: Value, target: Value, weight: Value = None, pos_weight: Value = None, reduction: int = 1
) -> Value:
    if not is_secret(x):
        return NotImplemented
    positive = 1.0 if pos_weight is None else target * (pos_weight - 1) + 1
    loss = (-x).apply("softplus") * positive + x * (1 - target)
    return reduced(loss if weight is None else loss * weight, reduction)


@rule("binary_cross_entropy")
def _cross_entropy(call: Call, x: Value, target: Value, weight: Value = None, reduction: int = 1) -> Value:
    if not is_secret(x):
        return NotImplemented
    loss = -(x.apply("log") * target + (1 - x).apply("log") * (1 - target))
    return reduced(loss if weight is None else loss * weight, reduction)
