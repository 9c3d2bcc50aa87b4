"""The table of operators by name, and the conversions of their inputs."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from ringloom.errors import CaptureError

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


def known(x: Any) -> Any:
    """An input that sets a shape or an option, as Python numbers."""
    if isinstance(x, Tensor):
        raise CaptureError("an input that sets a shape or an option depends on the data; make it an initializer")
    return x.tolist() if isinstance(x, np.ndarray | np.generic) else x


def known_integer(x: Any) -> int:
    """An input that holds one whole number, as a scalar or in a tensor."""
    return int(np.ravel(known(x))[0])


def constant(values: Any, *shape: int) -> Tensor:
    """An attribute's numbers as a float64 tensor, flat unless a shape is given."""
    return torch.tensor(np.reshape(values, shape or -1), dtype=torch.float64)


def dtype_of(number: int) -> torch.dtype:
    """The dtype for one of ONNX's numbered element types."""
    dtype: torch.dtype = tensor(np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(number))).dtype
    return dtype


def on_tensors(function: Operator) -> Operator:
    """An operator that gets its constant inputs as tensors, and not as arrays."""
    return functools.wraps(function)(lambda *inputs, **attributes: function(*map(tensor, inputs), **attributes))
