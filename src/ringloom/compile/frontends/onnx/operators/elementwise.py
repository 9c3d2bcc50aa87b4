"""The operators that work element by element."""

import functools
import operator
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.compile.frontends.onnx.operators.table import (
    OPERATORS,
    Operator,
    defines,
    dtype_of,
    element_type_of,
    known,
    on_tensors,
    tensor,
)
from ringloom.support.errors import CaptureError


def _folding(function: Operator) -> Operator:
    return lambda *inputs: functools.reduce(function, inputs)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc")


# PyTorch has these under the same names, in lower case.
_NAMED = (
    "Abs Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Neg Reciprocal Relu Sigmoid Sign Sin Sinh Sqrt "
    "Tan Tanh"
)
_FUNCTIONS: dict[str, Operator] = {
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
    "Cast": lambda x, to, saturate=1, round_mode="up": x.to(dtype_of(to)),
}
OPERATORS.update({name: on_tensors(function) for name, function in _FUNCTIONS.items()})


OPERATORS["Identity"] = lambda x: x
# What is encrypted is a finite number.
OPERATORS["IsNaN"] = lambda x: np.zeros(x.shape, bool)
OPERATORS["IsInf"] = lambda x, detect_negative=1, detect_positive=1: np.zeros(x.shape, bool)


@defines("CastLike")
def _cast_like(x: Any, like: Any, saturate: int = 1, round_mode: str = "up") -> Any:
    if isinstance(x, Tensor):
        return x.to(tensor(like).dtype)
    return x.astype(onnx.helper.tensor_dtype_to_np_dtype(element_type_of(like)))


@defines("Where")
def _where(condition: Any, x: Any, y: Any) -> Tensor:
    if not isinstance(condition, Tensor) and (condition.all() or not condition.any()):
        return tensor(x if condition.any() else y).expand(np.broadcast_shapes(condition.shape, x.shape, y.shape))
    return torch.where(tensor(condition), tensor(x), tensor(y))


@defines("Clip")
def _clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    low, high = (each if isinstance(each, Tensor) else known(each) for each in (min, max))
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        # `clamp` takes two tensors or two numbers, and not one of each.
        has_both = low is not None and high is not None
        return _clip(_clip(x, low), None, high) if has_both else tensor(x).clamp(low, high)
    return x if low is None and high is None else x.clamp(low, high)


@defines("Dropout")
def _dropout(x: Tensor, ratio: Any = None, training_mode: Any = False, seed: int = 0) -> Any:
    if known(training_mode):
        raise CaptureError("it is in training mode, and so random; export the model for inference")
    return x, np.ones(x.shape, bool)
