"""Every private PyTorch name that ringloom needs, so that a new release of PyTorch is checked against one file."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch import _numpy as torch_numpy
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

__all__ = [
    "DataDependentOutputException",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "decomposition_table",
    "pytree",
    "torch_numpy",
]

EXTENSION_FILE = torch._C.__file__
"""The shared library that links PyTorch's OpenMP."""
BatchNorm = nn.modules.batchnorm._BatchNorm
MODULE_CALL = "_call_impl"
"""The method of a module that runs its hooks and its `forward`."""
TRACER_LOGGERS = ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes")
WITH_REAL_CONSTANTS: dict[str, Any] = {"_allow_non_fake_inputs": True}
"""The option with which `make_fx` lets a function close over real tensors."""


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def version(tensor: Tensor) -> tuple[int, int]:
    """It changes when the tensor is written in place or gets other memory."""
    return tensor._version, tensor.data_ptr()


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The dict in which a module keeps its buffers."""
    return module._buffers


def under_transform() -> bool:
    """Whether the caller runs inside `torch.func.grad` or `vmap`."""
    return torch._C._are_functorch_transforms_active()


def is_transformed(tensor: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def without_tracers() -> AbstractContextManager[object]:
    return _disable_current_modes()


def without_function_modes() -> AbstractContextManager[object]:
    return torch._C.DisableTorchFunction()


def without_transforms() -> AbstractContextManager[object]:
    return torch._C._DisableFuncTorch()
