"""Rules for calls that work element by element: arithmetic, functions of one variable, logic and selection."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ringloom.compile.frontends.model.integers import whole_range
from ringloom.compile.frontends.model.rules.comparing import is_zero, number
from ringloom.compile.frontends.model.rules.masks import is_masking
from ringloom.compile.frontends.model.rules.table import Call, Unsupported, Value, explain_missing, rule
from ringloom.compile.tensor.emitter import Traced, formula_of, is_secret
from ringloom.compile.tensor.formula import Formula
from ringloom.ir.dialects.tensor import FunctionOp

EXACT_THRESHOLD = 15
"""Torch's softplus turns into x at its threshold. From this one up, that jump is lost in the rounding of float32."""
# max(x, y) is relu(x − y) + y. For a y below this, that would round x away, so it is relu(y − x) + x.
_REMOTE = -(2.0**24)


def relu(x: Traced) -> Traced:
    return x.apply("relu")


def before_relu(x: Traced) -> Traced:
    """The operand of the ReLU that gives x, or else x itself."""
    op = x.value.owner
    if isinstance(op, FunctionOp) and formula_of(op) == Formula.of("relu"):
        return Traced(x.emitter, op.operands[0])
    return x


def absolute(x: Traced) -> Traced:
    return 2 * relu(x) - x


def maximum(x: Value, y: Value) -> Value:
    if not (is_secret(x) or is_secret(y)):
        x, y = (v.double() if isinstance(v, Traced) else torch.as_tensor(v, dtype=torch.float64) for v in (x, y))
        public = [v for v in (x, y) if isinstance(v, Traced)]
        shape = torch.broadcast_shapes(x.shape, y.shape)
        return public[0].emitter.call("torch.maximum", shape, x, y) if public else torch.maximum(x, y)
    x, y = (x, number(y)) if is_secret(x) else (y, number(x))
    if isinstance(y, float | Tensor) and bool((torch.as_tensor(y) == -math.inf).all()):
        return x
    if isinstance(y, float | Tensor) and bool((torch.as_tensor(y) < _REMOTE).any()):
        return relu(y - x) + x
    return relu(x - y) + y


def minimum(x: Value, y: Value) -> Traced:
    return -maximum(-number(x), -number(y))


def select(condition: Value, x: Value, y: Value) -> Value:
    """x where the condition is 1, and y where it is 0."""
    x, y, condition = number(x), number(y), number(condition)
    if isinstance(condition, Traced):
        result = condition * (x - y) + y
        if is_masking(x) != is_masking(y):
            condition.emitter.filled[result.value] = (x, condition, y) if is_masking(y) else (y, 1 - condition, x)
        return result
    # Constants are selected, not multiplied, so that the −∞ of a mask stays where it is.
    sides = (x, condition > 0), (y, condition <= 0)
    fixed = sum(torch.where(mask, condition.new_ones(()) * v, 0.0) for v, mask in sides if not isinstance(v, Traced))
    return sum(v * mask for v, mask in sides if isinstance(v, Traced)) + fixed


def _clamp(x: Value, min: Value = None, max: Value = None) -> Traced:
    if isinstance(min, int | float) and isinstance(max, int | float) and _REMOTE < min < max < math.inf:
        return relu(x - min) - relu(x - max) + min
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _softplus(x: Traced, beta: float = 1, threshold: float = EXACT_THRESHOLD) -> Value:
    scaled = x * beta
    smooth = scaled.apply("softplus") / beta
    return smooth if threshold >= EXACT_THRESHOLD else select((scaled - threshold).apply("step"), x, smooth)


@rule("pow float_power")
def _power(call: Call, x: Value, exponent: Value) -> Value:
    if isinstance(exponent, Tensor) and exponent.unique().numel() == 1:
        exponent = exponent.flatten()[0].item()
    if isinstance(exponent, int | float):
        return x**exponent
    if isinstance(exponent, Tensor):
        return sum(x**value * (exponent == value) for value in exponent.unique().tolist())
    whole = not call.result.is_floating_point() or not call.dtypes[0].is_floating_point
    if whole if isinstance(x, Traced) else not (torch.as_tensor(x) > 0).all():
        raise Unsupported(f"{call.name} with an exponent from an input needs a positive base, and floats")
    logarithm: Value
    if isinstance(x, Traced) and not x.encrypted:
        logarithm = x.emitter.call("torch.log", x.shape, x.double())
    else:
        logarithm = x.apply("log") if isinstance(x, Traced) else torch.as_tensor(x, dtype=torch.float64).log()
    return (exponent * logarithm).apply("exp")


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "neg negative": lambda x: -x,
    "mul multiply": lambda x, y: number(x) * number(y),
    "sub subtract": lambda x, y, alpha=1: number(x) - number(y) * alpha,
    "rsub": lambda x, y, alpha=1: number(y) - number(x) * alpha,
    "square": lambda x: x**2,
    "reciprocal": lambda x: x**-1,
    "sqrt": lambda x: x**0.5,
    "rsqrt": lambda x: x**-0.5,
    "abs absolute": absolute,
    "maximum fmax": maximum,
    "minimum fmin": minimum,
    "clamp clip clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "relu6": lambda x: _clamp(x, 0, 6),
    "leaky_relu": lambda x, negative_slope=0.01: relu(x) * (1 - negative_slope) + x * negative_slope,
    "_prelu_kernel": lambda x, slope: relu(x) * (1 - slope) + x * slope,
    "elu": lambda x, alpha=1, scale=1, input_scale=1: (
        (x * input_scale).apply("elu", alpha * input_scale) * (scale / input_scale)
    ),
    "gelu": lambda x, approximate="none": x.apply("gelu" if approximate == "none" else "gelu_tanh"),
    "softplus": _softplus,
    "log_sigmoid": lambda x: -(-x).apply("softplus"),
    "log_sigmoid_forward": lambda x: (-(-x).apply("softplus"), None),
    "mish": lambda x: x * x.apply("softplus").apply("tanh"),
    "expm1": lambda x: x.apply("exp") - 1,
    "exp2": lambda x: (x * math.log(2)).apply("exp"),
    "log1p": lambda x: (x + 1).apply("log"),
    "log2": lambda x: x.apply("log") / math.log(2),
    "log10": lambda x: x.apply("log") / math.log(10),
    "logaddexp": lambda x, y: (number(x) - y).apply("softplus") + y,
    "xlogy": lambda x, y: y.apply("log") * x if is_secret(y) else NotImplemented,
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "atanh": lambda x: ((1 + x).apply("log") - (1 - x).apply("log")) / 2,
    "hypot": lambda x, y: (x * x + y * y) ** 0.5,
    "erfc": lambda x: 1 - x.apply("erf"),
    "lerp": lambda x, y, weight: (number(y) - x) * weight + x,
    "where": select,
    "masked_fill": lambda x, mask, value: select(mask, value, x),
    "nan_to_num": lambda x, *_: x,
}
_PRIMITIVES = "asinh atan cos cosh erf exp log relu sigmoid silu sin sinc sinh tanh"
_FUNCTIONS |= {name: lambda x, name=name: x.apply(name) for name in _PRIMITIVES.split()}
for _names, _function in _FUNCTIONS.items():
    rule(_names)(lambda call, *args, _function=_function, **kwargs: _function(*args, **kwargs))


@rule("add")
def _add(call: Call, x: Value, y: Value, alpha: float = 1) -> Value:
    x, y = number(x), number(y)
    return x + y - x * y if call.result.dtype == torch.bool and alpha else x + y * alpha


@rule("div divide true_divide")
def _divide(call: Call, x: Value, y: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise Unsupported(explain_missing("floor_divide"))
    quotient = number(x) / number(y)
    return quotient.within(-1, 1) if is_secret(quotient) and _divides_by_own_norm(call.node) else quotient


def _divides_by_own_norm(node: Node) -> bool:
    """Whether a division is the last step of `normalize`, whose bounds interval arithmetic cannot see."""
    aten, divisor = torch.ops.aten, node.args[1]
    while isinstance(divisor, Node) and divisor.target in (aten.expand_as.default, aten.clamp_min.default):
        divisor = divisor.args[0]
    if not isinstance(divisor, Node) or divisor.target is not aten.linalg_vector_norm.default:
        return False
    return divisor.args[0] is node.args[0] and divisor.args[1:2] in ((), (1,), (2,)) and divisor.args[3:4] == (True,)


_LOGIC: dict[str, Callable[..., Value]] = {
    "logical_not bitwise_not": lambda x: 1 - x,
    "logical_and bitwise_and __and__": lambda x, y: x * y,
    "logical_or bitwise_or __or__": lambda x, y: x + y - x * y,
    "logical_xor bitwise_xor __xor__": lambda x, y: x + y - 2 * (x * y),
}


@rule(" ".join(_LOGIC), public=True)
def _logic(call: Call, *operands: Value) -> Value:
    if any(dtype != torch.bool for dtype in call.dtypes):
        raise Unsupported(f"{call.name} needs Boolean operands here; compare first")
    result = next(function for names, function in _LOGIC.items() if call.name in names.split())(*map(number, operands))
    return result if result.encrypted else call.emitter.call("torch.gt", result.shape, result, 0.5)


@rule("to _to_copy type_as convert_element_type copy", public=True)
def _convert(call: Call, x: Value, *args: Any, **kwargs: Any) -> Value:
    x, before = (args[0], call.dtypes[1]) if call.name == "copy" else (x, call.dtypes[0])
    if is_secret(x) and before.is_floating_point and not call.result.is_floating_point() and whole_range(x):
        before = torch.int64
    if is_secret(x) and call.result.dtype == torch.bool and before != torch.bool and not before.is_floating_point:
        return 1 - is_zero(x)
    if is_secret(x):
        refuse_rounding(before, call.result.dtype)
    return x.to(call.result.dtype) if isinstance(x, Traced | Tensor) else torch.tensor(x, dtype=call.result.dtype)


def refuse_rounding(before: torch.dtype, after: torch.dtype) -> None:
    if not after.is_floating_point and (before.is_floating_point or (after == torch.bool and before != torch.bool)):
        raise Unsupported(
            f"a conversion to {after} rounds, which encrypted data cannot; convert after decrypt, or give an input "
            "that is a mask or an index as Booleans or integers"
        )


@rule("fill", public=True)
def _fill(call: Call, x: Value, value: Value) -> Value:
    if is_secret(value):
        refuse_rounding(call.dtypes[1], call.result.dtype)
    given = value if isinstance(value, Traced | Tensor) else torch.tensor(value, dtype=torch.float64)
    return given.to(call.result.dtype)


@rule("clone contiguous detach alias lift_fresh lift_fresh_copy positive resolve_conj conj _conj real", public=True)
@rule("dropout feature_dropout alpha_dropout feature_alpha_dropout", public=True)
def _same(call: Call, x: Value, *args: Any, **kwargs: Any) -> Value:
    return x
