"""Rules for the calls that `torch.func.grad` leaves. Each multiplies by the incoming gradient last."""

import math
from collections.abc import Callable
from typing import Any

from xdsl.ir import OpResult

from ringloom.compile.frontends.model.pieces import mapped_from
from ringloom.compile.frontends.model.rules.elementwise import EXACT_THRESHOLD, before_relu, select
from ringloom.compile.frontends.model.rules.layers import class_weights
from ringloom.compile.frontends.model.rules.table import Call, Value, rule
from ringloom.compile.tensor.emitter import Traced, is_secret
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import SoftmaxOp


def _gelu_slope(x: Traced, approximate: str = "none") -> Value:
    if approximate != "none":
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
        tanh = inner.apply("tanh")
        return (tanh + 1) / 2 + x * (1 - tanh * tanh) * (1 + 0.134145 * (x * x)) / math.sqrt(2 * math.pi)
    return ((x / math.sqrt(2)).apply("erf") + 1) / 2 + x * (x * x / -2).apply("exp") / math.sqrt(2 * math.pi)


def _silu_slope(x: Traced) -> Value:
    sigmoid = x.apply("sigmoid")
    return sigmoid * (1 + x * (1 - sigmoid))


def _softplus_slope(x: Traced, beta: float, threshold: float) -> Value:
    scaled = x * beta
    smooth = scaled.apply("sigmoid")
    return smooth if threshold >= EXACT_THRESHOLD else select((scaled - threshold).apply("step"), 1.0, smooth)


def _threshold_slope(x: Traced, threshold: float) -> Value:
    # A ReLU's gradient is taken from its result, half of which lies at the jump. Its operand does not.
    return (before_relu(x) if threshold == 0 else x - threshold).apply("step")


_SLOPES: dict[str, Callable[..., Value]] = {
    "sigmoid_backward": lambda y: y - y * y,
    "tanh_backward": lambda y: 1 - y * y,
    "softplus_backward": _softplus_slope,
    "log_sigmoid_backward": lambda x, buffer: (-x).apply("sigmoid"),
    "gelu_backward": _gelu_slope,
    "silu_backward": _silu_slope,
    "threshold_backward": _threshold_slope,
}


@rule(" ".join(_SLOPES))
def _chain(call: Call, gradient: Value, x: Value, *args: Any, **kwargs: Any) -> Value:
    return _SLOPES[call.name](x, *args, **kwargs) * gradient if is_secret(x) else NotImplemented


@rule("mse_loss_backward")
def _mse_loss(call: Call, gradient: Value, x: Value, target: Value, reduction: int) -> Value:
    return (x - target) * (gradient * (2 / (math.prod(call.shape) if reduction == 1 else 1)))


@rule("nll_loss_backward nll_loss2d_backward")
def _nll_loss(
    call: Call, gradient: Value, scores: Value, labels: Value, weight: Value, reduction: int, ignored: int, total: Value
) -> Value:
    if reduction == 0 and scores.ndim > 1:
        gradient = gradient.reshape((labels.shape[0], 1, *labels.shape[1:]))
    hot = class_weights(call, scores, labels, weight, ignored)[0]
    return hot * -(gradient / total if reduction == 1 else gradient)


@rule("_log_softmax_backward_data")
def _log_softmax(call: Call, gradient: Value, y: Value, dim: int, dtype: object) -> Value:
    if not is_secret(y):
        return NotImplemented
    return gradient - _exponential(y) * gradient.sum([dim], True)


def _exponential(y: Traced) -> Traced:
    """exp(y), which for y = x − log Σ exp(x) is the softmax that came with that logarithm."""
    op = y.value.owner
    if isinstance(op, semantic.Subtract) and (spread := mapped_from(Traced(y.emitter, op.operands[1]))):
        total = spread[0].value
        if isinstance(total, OpResult) and isinstance(total.op, SoftmaxOp) and total.op.operands[0] is op.operands[0]:
            return Traced(y.emitter, total.op.results[0])
    return y.apply("exp")
