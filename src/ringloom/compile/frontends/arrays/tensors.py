"""A NumPy function of arrays as PyTorch code. PyTorch's own rendering of NumPy's functions does most of the work."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.compile.frontends.arrays.imitation import MAKERS, MASKED, Imitation, unsupported
from ringloom.compile.frontends.arrays.rebinding import rebound
from ringloom.compile.frontends.model.reference import StandIn
from ringloom.support import trees
from ringloom.support.errors import CaptureError
from ringloom.support.torch_private import torch_numpy


class OfArrays(StandIn):
    """A function that takes arrays where `build` has tensors."""

    has_users_code = True

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _converted(Tensor, TensorArray, (args, kwargs))
        results = rebound(TensorArray, self.function)(*args, **kwargs)
        self.labels[:] = [()] * len(trees.leaves(results))
        return _converted((np.ndarray, np.generic), tensor_of, results)

    def original(self, *args: Any, **kwargs: Any) -> Any:
        return _converted((np.ndarray, np.generic), tensor_of, on_arrays(self.function)(*args, **kwargs))


def on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """Calls it with real arrays in place of tensors."""

    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _converted(Tensor, partial(Tensor.numpy, force=True), (args, kwargs))
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return call


def _converted(kinds: Any, convert: Callable[[Any], Any], tree: Any) -> Any:
    return trees.map_leaves(lambda leaf: convert(leaf) if isinstance(leaf, kinds) else leaf, tree)


def tensor_of(x: Any) -> Tensor:
    return x._tensor if isinstance(x, TensorArray) else torch.tensor(np.array(x, order="C"))


class TensorArray(Imitation):
    """An array that is a tensor. As in NumPy, a slice shares its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.shape, self.ndim, self.size = tuple(tensor.shape), tensor.ndim, tensor.numel()
        self.dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))

    __class__ = property(lambda _: np.ndarray)

    @classmethod
    def _takes(cls, function: Any, leaves: Sequence[Any]) -> bool:
        return function.__name__ in MAKERS or super()._takes(function, leaves)

    @classmethod
    def _call(cls, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name, module = function.__name__, getattr(function, "__module__", "numpy")
        if name in _OWN:
            return cls(_OWN[name](*args, **kwargs))
        library = {"numpy": torch_numpy, "numpy.linalg": torch_numpy.linalg, "numpy.fft": torch_numpy.fft}.get(module)
        if name in _OF_DATA or (name == "where" and len(args) == 1):
            raise CaptureError(f"np.{name}: {MASKED}")
        if (rendering := getattr(library, name, None)) is None:
            raise unsupported(getattr(function, "__qualname__", name))
        results = rendering(*trees.map_leaves(_operand, args), **trees.map_leaves(_operand, kwargs))
        return _converted(torch_numpy.ndarray, lambda y: cls(y.tensor), results)

    def _clamped(self, low: float, high: float) -> Any:
        """Its two kinks then lie side by side."""
        x = tensor_of(self.astype(np.result_type(self.dtype, low, high)))
        return TensorArray(x.clamp(np.asarray(low).item(), np.asarray(high).item()))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(self.shape[0]))

    def __getitem__(self, key: Any) -> Any:
        tensor, parts = self._tensor, _index(key)
        for at, part in enumerate(parts):
            if isinstance(part, torch_numpy.ndarray) and part.tensor.dtype == torch.bool:
                raise CaptureError(MASKED)
            if isinstance(part, slice) and (part.step or 1) < 0:
                is_late = any(each is ... for each in parts[:at])
                count = sum(each is not None for each in (parts[at:] if is_late else parts[:at]))
                axis = self.ndim - count if is_late else count
                start, stop, step = part.indices(length := self.shape[axis])
                tensor, parts[at] = tensor.flip(axis), slice(length - 1 - start, length - 1 - stop, -step)
        picked = torch_numpy.ndarray(tensor)[tuple(parts)].tensor
        return TensorArray(picked if picked.ndim else picked.clone())

    def __setitem__(self, key: Any, values: Any) -> None:
        # NumPy reads all values before it writes any.
        values = values.copy() if isinstance(values, TensorArray) else values
        torch_numpy.ndarray(self._tensor)[tuple(_index(key))] = _operand(values)


def _operand(x: Any) -> Any:
    if isinstance(x, np.integer | np.bool_):
        return x.item()
    if isinstance(x, np.dtype) or (isinstance(x, type) and issubclass(x, np.generic)):
        return np.dtype(x).name
    return torch_numpy.ndarray(tensor_of(x)) if hasattr(x, "__array__") else x


def _index(key: Any) -> list[Any]:
    """With each constant mask as the positions that it selects."""
    parts: list[Any] = []
    for part in key if isinstance(key, tuple) else (key,):
        part = np.array(part) if isinstance(part, list | range) else part
        parts += part.nonzero() if type(part) is np.ndarray and part.dtype == bool else [part]
    return list(map(_operand, parts))


def _floats(x: TensorArray) -> Tensor:
    return x._tensor if x._tensor.is_floating_point() else x._tensor.double()


def _on_floats(function: Callable[[Tensor], Tensor]) -> Callable[[TensorArray], Tensor]:
    return lambda x: function(_floats(x))


def _logsumexp(a: TensorArray, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return _floats(a).logsumexp(tuple(range(a.ndim)) if axis is None else axis, keepdims)


def _along(function: Callable[[Tensor, int], Tensor], x: TensorArray, axis: int | None = None) -> Tensor:
    return function(_floats(x).flatten(), 0).reshape(x.shape) if axis is None else function(_floats(x), axis)


def _dot(a: Any, b: Any) -> Tensor:
    if min(np.ndim(a), np.ndim(b)) == 0:
        return tensor_of(np.multiply(a, b))
    return tensor_of(np.matmul(a, b) if np.ndim(b) < 3 else np.tensordot(a, b, ([-1], [-2])))


def _pad(array: TensorArray, pad_width: Any, mode: str = "constant", *, constant_values: float = 0) -> Tensor:
    x, widths = array._tensor, np.broadcast_to(pad_width, (array.ndim, 2))
    if mode == "constant":
        return F.pad(x, widths[::-1].ravel().tolist(), value=constant_values)
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise unsupported(f"np.pad with the mode {mode}")
    for axis, own in enumerate(widths):
        x = x.index_select(axis, tensor_of(np.pad(np.arange(x.shape[axis]), own, mode)))  # type: ignore[call-overload]
    return x


_OF_DATA = ("nonzero", "flatnonzero", "argwhere", "unique", "extract", "compress")
_OWN: dict[str, Callable[..., Tensor]] = {
    "expit": _on_floats(torch.sigmoid),
    "log_expit": _on_floats(F.logsigmoid),
    "erf": _on_floats(torch.erf),
    "erfc": _on_floats(torch.erfc),
    "ndtr": _on_floats(torch.special.ndtr),
    "softmax": partial(_along, torch.softmax),
    "log_softmax": partial(_along, torch.log_softmax),
    "logsumexp": _logsumexp,
    "astype": lambda x, dtype: x._tensor.to(getattr(torch, np.dtype(dtype).name), copy=True),
    "dot": _dot,
    "pad": _pad,
}
