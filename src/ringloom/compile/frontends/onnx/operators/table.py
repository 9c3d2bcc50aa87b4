"""The table of operators by name, and the conversions of their inputs."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.support.errors import CaptureError

T = TypeVar("T")
Operator = Callable[..., Any]
OPERATORS: dict[str, Operator] = {}


def defines(names: str) -> Callable[[Operator], Operator]:
    """Enters a function in the table, as the operators with these names, which spaces separate."""

    def enter(function: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names.split(), function))
        return function

    return enter


def tensor(x: Any) -> Any:
    """A constant as a tensor. PyTorch computes with few unsigned types, so those widen."""
    if not isinstance(x, np.ndarray | np.generic):
        return x
    if x.dtype.kind not in "biuf":
        raise CaptureError(f"it meets a constant of the type {x.dtype}")
    return torch.from_numpy(np.array(x, np.int64 if x.dtype.kind == "u" and x.itemsize > 1 else x.dtype))


def fixed(x: Any) -> Any:
    """An input that sets a shape, a position or an option, and so has to be a constant."""
    if isinstance(x, Tensor):
        raise CaptureError(
            "an input that sets a shape, a position or an option depends on the data; make it an initializer"
        )
    return x


def known(x: Any) -> Any:
    """A `fixed` input as Python numbers."""
    return x.tolist() if isinstance(x, np.ndarray | np.generic) else fixed(x)


def known_integer(x: Any) -> int:
    """An input that holds one whole number, as a scalar or in a tensor."""
    return int(np.ravel(known(x))[0])


def dtype_of(number: int) -> torch.dtype:
    """The dtype for one of ONNX's numbered element types."""
    dtype: torch.dtype = tensor(np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(number))).dtype
    return dtype


def element_type_of(x: Any) -> int:
    """The number that ONNX gives to the dtype of a tensor or an array."""
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(str(x.dtype).removeprefix("torch.")))


def widened(x: Tensor) -> Tensor:
    """At least float32, for a sum that would overflow in float16."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def chosen(options: Mapping[str, T], name: str, what: str) -> T:
    """The entry that an attribute names."""
    if name not in options:
        raise CaptureError(f"its {what} is {name}, and may be one of {', '.join(options)}")
    return options[name]


def times_along(x: Tensor, axis: int, matrix: np.ndarray) -> Tensor:
    """Multiplies each line of x along an axis by a matrix."""
    return F.linear(x.movedim(axis, -1), tensor(matrix).to(x.dtype)).movedim(-1, axis)


def on_tensors(function: Operator) -> Operator:
    """An operator that gets its constant inputs as tensors, and not as arrays."""
    return functools.wraps(function)(lambda *inputs, **attributes: function(*map(tensor, inputs), **attributes))
