"""What all imitations of an array share: NumPy's dispatch protocols, and the functions that are written in others."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ringloom.support import trees
from ringloom.support.errors import CaptureError

MAKERS = ("zeros", "ones", "empty", "full")
MASKED = "how many values a computed mask selects depends on the data. Keep the shape, and choose with np.where"
_REDUCTIONS: dict[str, Callable[..., Any]] = {"add": np.sum, "multiply": np.prod, "maximum": np.max, "minimum": np.min}


def unsupported(name: str) -> CaptureError:
    return CaptureError(
        f"{name} is not supported. Write it with what docs/models.md lists under NumPy functions, or have the client "
        "apply it before encrypt or after decrypt"
    )


class Imitation(NDArrayOperatorsMixin):
    """It has a shape and a dtype, and no values. `isinstance` takes it for what it imitates."""

    __pandas_priority__ = 5000
    dtype: Any
    ndim: int

    @classmethod
    def _call(cls, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result of a library's function."""
        raise NotImplementedError

    @classmethod
    def _takes(cls, function: Any, leaves: Sequence[Any]) -> bool:
        """Whether a call with these arguments has to give an imitation."""
        return any(isinstance(leaf, cls) for leaf in leaves)

    @classmethod
    def dispatching(cls, function: Any) -> Callable[..., Any]:
        """A library's function that does not ask its arguments by itself, as one that does."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if cls._takes(function, trees.leaves([args, kwargs])):
                return cls._dispatch(function, args, kwargs)
            return function(*args, **kwargs)

        return call

    @classmethod
    def _dispatch(cls, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        composed = _COMPOSED.get(function.__name__)
        return composed(*args, **kwargs) if composed else cls._call(function, args, kwargs)

    def __array_function__(self, function: Any, types: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if function.__module__ not in ("numpy", "numpy.linalg", "numpy.fft"):
            raise unsupported(f"{function.__module__}.{function.__name__}")
        return self._dispatch(function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "reduce" and ufunc.__name__ in _REDUCTIONS:
            return _REDUCTIONS[ufunc.__name__](*inputs, **{"axis": 0} | kwargs)
        (out, *_), mask = kwargs.pop("out", [None]), kwargs.pop("where", None)
        if method != "__call__" or kwargs or (mask is not None and out is None):
            raise unsupported(f"np.{ufunc.__name__}" + (" with such options" if method == "__call__" else f".{method}"))
        if mask is None:
            result = self._dispatch(ufunc, inputs, {})
        else:
            result = np.where(mask, ufunc(*(np.where(mask, x, 1) for x in inputs)), out)
        if out is not None and not isinstance(out, Imitation):
            raise CaptureError("it writes into an array of constants. Write a = a + x in place of a += x")
        return result if out is None else out._updated(result)

    def _updated(self, values: Any) -> Any:
        """After an operation in place. A single number cannot change, so its name takes the new one."""
        if not self.ndim:
            return values
        self[...] = values
        return self

    def _as_array(self) -> Any:
        return self

    def _clamped(self, low: float, high: float) -> Any:
        return np.minimum(np.maximum(self, low), high)

    def __getattr__(self, name: str) -> Any:
        """A method of an array is NumPy's function of that name."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        if name == "T":
            return np.transpose(self)
        if name in _METHODS:
            return partial(_METHODS[name], self)
        if name in ("resize", "partition", "put") or not callable(getattr(np.ndarray, name)) or not hasattr(np, name):
            raise unsupported(f"an array's {name}")
        return partial(getattr(np, name), self)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise CaptureError(
            "it needs a real array of the input's values, which the server cannot see. Use NumPy's functions, such as "
            "np.dot(w, x) for w.dot(x), and assign only into copies of the input or into np.zeros"
        )

    def __bool__(self) -> NoReturn:
        raise CaptureError(
            "it needs a value of the input in Python, which the server cannot see. Use np.where in place of `if`, & "
            "and | in place of `and` and `or`, and NumPy's functions in place of max and those of math"
        )

    __float__ = __int__ = __index__ = __bool__


def _as_array(x: Any, dtype: Any = None, *, copy: bool | None = None, order: object = None) -> Any:
    if isinstance(x, list | tuple):
        x = np.stack([_as_array(each) for each in x])
    x = x._as_array() if isinstance(x, Imitation) else np.asarray(x)
    return x.astype(dtype) if dtype is not None and x.dtype != dtype else x.copy() if copy else x


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if np.isscalar(low) and np.isscalar(high):
        return a._clamped(low, high)
    a = a if low is None else np.maximum(a, low)
    return a.copy() if high is None else np.minimum(a, high)


def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    pairs = reversed(list(zip(condlist, choicelist, strict=True)))
    return reduce(lambda rest, pair: np.where(pair[0], pair[1], rest), pairs, default)


def _interp(x: Any, xp: Any, fp: Any) -> Any:
    slopes = np.diff(fp) / np.diff(xp)
    return (np.clip(_as_array(x)[..., None], xp[:-1], xp[1:]) - xp[:-1]) @ slopes + fp[0]


def _gathered(values: Sequence[Any]) -> Any:
    """A shape or an order of axes, which a method takes as one argument or as several."""
    return values[0] if len(values) == 1 else values or None


_METHODS: dict[str, Callable[..., Any]] = {
    "reshape": lambda x, *shape, **options: np.reshape(x, _gathered(shape), **options),
    "transpose": lambda x, *axes: np.transpose(x, _gathered(axes)),
    "flatten": lambda x: np.ravel(x).copy(),
    "astype": lambda x, dtype, copy=True: x._call(np.astype, (x, dtype), {}),
    "fill": lambda x, value: x._updated(value),
    "sort": lambda x, axis=-1: x._updated(np.sort(x, axis)),
}
_COMPOSED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["asarray", "asanyarray", "ascontiguousarray"], _as_array),
    "array": partial(_as_array, copy=True),
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "clip": _clip,
    "select": _select,
    "interp": _interp,
    "polyval": lambda p, x: reduce(lambda total, factor: total * x + factor, p[1:], p[0] + 0 * _as_array(x)),
    "cbrt": lambda x: np.sign(x) * np.abs(x) ** (1 / 3),
    "logit": lambda x: np.log(x) - np.log(1 - x),
}
