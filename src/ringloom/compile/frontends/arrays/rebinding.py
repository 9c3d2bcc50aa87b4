"""Copies of the user's functions in which `np.asarray`, `np.zeros`, `pd.concat` and the like take imitations.

Those do not dispatch on their arguments. A copy looks up its global and closed-over names through `rebound`, so the
libraries and the user's own objects stay as they are.
"""

import copy
import sys
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ringloom.compile.frontends.arrays.imitation import MAKERS, Imitation

_LIBRARIES = {"numpy", "scipy", "pandas", "sklearn", "torch", "ringloom", *sys.stdlib_module_names}
_UNDISPATCHED = {
    "numpy": ("asarray", "asanyarray", "ascontiguousarray", "array", *MAKERS),
    "scipy": ("softmax", "log_softmax", "logsumexp"),
    "pandas": ("DataFrame", "Series", "concat", "cut", "isna", "notna", "get_dummies", "qcut", "to_datetime"),
    "sklearn": ("check_array", "validate_data"),
}
_ESTIMATOR_METHODS = ("transform", "inverse_transform", "predict", "predict_proba", "decision_function")


def rebound(kind: type[Imitation], value: Any) -> Any:
    """What the user's code gets in place of a value that it names, while it runs on that kind of imitation."""
    if isinstance(value, Imitation):
        return value
    if isinstance(value, ModuleType):
        return _Module(kind, value)
    if value is np.c_ or value is np.r_:
        return _Joiner(value)
    if isinstance(value, partial):
        return partial(rebound(kind, value.func), *value.args, **value.keywords)
    if type(value) in (list, tuple, dict):
        if not any(map(is_estimator, value.values() if isinstance(value, dict) else value)):
            return value
        if isinstance(value, dict):
            return {key: rebound(kind, each) for key, each in value.items()}
        return type(value)(rebound(kind, each) for each in value)
    if is_estimator(value) and not isinstance(value, type):
        twin = copy.copy(value)
        methods = [name for name in _ESTIMATOR_METHODS if hasattr(value, name)]
        vars(twin).update({name: kind.dispatching(getattr(value, name)) for name in methods})
        return twin
    if not callable(value):
        return value
    if getattr(value, "__name__", None) in _UNDISPATCHED.get(_library(getattr(value, "__module__", None)), ()):
        return _Class(kind, value) if isinstance(value, type) else kind.dispatching(value)
    if isinstance(value, FunctionType):
        return partial(_run_copy, kind, value) if _is_users(value) else value
    if isinstance(value, MethodType):
        return kind.dispatching(value) if is_estimator(value.__self__) else method_of(kind, value)
    return method_of(kind, value.__call__) if _is_users(type(value).__call__) else value


def method_of(kind: type[Imitation], method: Any) -> Any:
    """A method of the user's, on a copy of its object whose attributes and other methods are rebound."""
    owner = method.__self__
    if not _is_users(_unwrapped(method.__func__)) or isinstance(owner, type) or not hasattr(owner, "__dict__"):
        return method
    twin = copy.copy(owner)
    own = {name: _unwrapped(each) for base in reversed(type(owner).__mro__) for name, each in vars(base).items()}
    vars(twin).update({name: partial(_run_copy, kind, each, twin) for name, each in own.items() if _is_users(each)})
    vars(twin).update({name: rebound(kind, each.__func__) for name, each in own.items() if type(each) is staticmethod})
    # A method that an object keeps as an attribute would lead back to that object without end.
    kept = {name: each for name, each in vars(owner).items() if getattr(each, "__self__", None) is not owner}
    vars(twin).update({name: rebound(kind, each) for name, each in kept.items()})
    return partial(_run_copy, kind, _unwrapped(method.__func__), twin)


def is_estimator(value: object) -> bool:
    return hasattr(value, "get_params") and hasattr(value, "fit")


def _library(module: object) -> str:
    return str(module).partition(".")[0]


def _is_users(function: object) -> bool:
    return isinstance(function, FunctionType) and _library(function.__globals__.get("__name__")) not in _LIBRARIES


def _unwrapped(function: Any) -> Any:
    """Without the wrapper that scikit-learn puts around each `transform`."""
    is_wrapper = isinstance(function, FunctionType) and _library(function.__globals__.get("__name__")) == "sklearn"
    return getattr(function, "__wrapped__", function) if is_wrapper else function


def _run_copy(kind: type[Imitation], function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    class Names(dict[str, Any]):
        def __getitem__(self, name: str) -> Any:
            return _length if name == "len" and name not in self else rebound(kind, super().__getitem__(name))

    def cell(own: CellType) -> CellType:
        if own == CellType():
            return own
        value = rebound(kind, own.cell_contents)
        return own if value is own.cell_contents else CellType(value)

    closure = tuple(map(cell, function.__closure__ or ()))
    twin = FunctionType(function.__code__, Names(function.__globals__), None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin(*args, **kwargs)


def _length(x: Any) -> Any:
    """The built-in `len` gives a plain `int`, which forgets that it counts rows."""
    return x.shape[0] if isinstance(x, Imitation) else len(x)


class _Module:
    def __init__(self, kind: type[Imitation], module: object) -> None:
        self._kind, self._real = kind, module

    def __getattr__(self, name: str) -> Any:
        return rebound(self._kind, getattr(self._real, name))


class _Class(_Module):
    """`pd.DataFrame` or `pd.Series`, to call or to test for."""

    _real: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._kind.dispatching(self._real)(*args, **kwargs)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._real)  # type: ignore[arg-type]


class _Joiner:
    """`np.c_` or `np.r_`."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not any(isinstance(part, Imitation) for part in parts):
            return self._real[key]
        if self._real is np.r_:
            return np.concatenate([np.atleast_1d(part) for part in parts])
        return np.concatenate([part if np.ndim(part) > 1 else np.reshape(part, (-1, 1)) for part in parts], -1)
