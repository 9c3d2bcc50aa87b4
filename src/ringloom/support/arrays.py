"""Between NumPy's arrays and PyTorch's tensors, for the layers that work without PyTorch.

Their memory on the CPU is always NumPy's. Once PyTorch is loaded, they show it as tensors, which share that memory.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
DTYPES = (
    *("float64", "float32", "float16", "bfloat16"),
    *("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8", "bool"),
)


def loaded_torch() -> Any:
    """PyTorch, or None unless the program has imported it."""
    torch = sys.modules.get("torch")
    return None if torch is None or getattr(torch.__spec__, "_initializing", False) else torch


def installed_torch() -> Any:
    """PyTorch, imported now if need be, or None where it is not installed."""
    try:
        return importlib.import_module("torch")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        return None


def shown(x: Any) -> Any:
    """An array as a tensor, if PyTorch is loaded."""
    return torch.from_numpy(x) if isinstance(x, np.ndarray) and (torch := loaded_torch()) else x


def for_user(x: Any) -> Any:
    """An array as a tensor, if PyTorch is installed."""
    return shown(x) if installed_torch() else x


def is_tensor(x: object) -> bool:
    return (torch := loaded_torch()) is not None and isinstance(x, torch.Tensor)


def on_host(x: Any) -> NDArray[Any]:
    """A tensor or an array as an array. On the CPU it is the same memory."""
    return x if isinstance(x, np.ndarray) else x.detach().cpu().numpy()


def on_device(x: Any, device: Any) -> Any:
    return x if isinstance(x := shown(x), np.ndarray) else x.to(device)


def cpu() -> Any:
    """What the `device` of an array or a tensor on the CPU equals."""
    return torch.device("cpu") if (torch := loaded_torch()) else "cpu"


def is_cpu(device: object) -> bool:
    return getattr(device, "type", device) == "cpu"


def address(x: Any) -> int:
    return int(x.ctypes.data if isinstance(x, np.ndarray) else x.data_ptr())


def strides(x: Any) -> tuple[int, ...]:
    """The strides of an array or a tensor, in elements."""
    return tuple(step // x.itemsize for step in x.strides) if isinstance(x, np.ndarray) else x.stride()


def strided(x: Any, shape: tuple[int, ...], steps: tuple[int, ...]) -> Any:
    """Another view of the memory that starts where x does. The steps are in elements."""
    if isinstance(x, np.ndarray):
        return np.lib.stride_tricks.as_strided(x, shape, [step * x.itemsize for step in steps])
    return x.as_strided(shape, steps)


def contiguous(x: Any) -> Any:
    return np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x.contiguous()


def copy_into(target: Any, source: Any, dtype: str) -> None:
    """Fills the target's memory with the source's values as this type. On the CPU, PyTorch's threads stay asleep."""
    if is_cpu(target.device):
        on_host(target).view(dtype)[:] = on_host(source)
    else:
        target.view(getattr(loaded_torch(), dtype)).copy_(source)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


class _Field:
    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, value: object) -> None:
        instance.__dict__[self._name] = value

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            raise AttributeError(self._name)
        value = instance.__dict__[self._name]
        if type(value) in (np.ndarray, str) and (torch := loaded_torch()):
            value = instance.__dict__[self._name] = getattr(torch, value) if type(value) is str else shown(value)
        return value


def showing_tensors(record: type[T]) -> type[T]:
    """For a dataclass: its fields of `Array` and `DType` read as tensors and dtypes once PyTorch is loaded."""
    for name, annotation in record.__annotations__.items():
        if annotation in (Array, DType, "Array", "DType"):
            setattr(record, name, _Field(name))
    return record


if TYPE_CHECKING:
    Array = Any
    DType = Any
    Place = Any
else:

    class Array:
        """The annotation of a tensor or an array."""

    class DType:
        """The annotation of a `torch.dtype`, or of its name."""

    class Place:
        """The annotation of a `torch.device`, or of its name."""
