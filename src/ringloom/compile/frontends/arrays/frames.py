"""The attributes and methods of an imitation of a Series or a DataFrame."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ringloom.compile.frontends.arrays import elementwise
from ringloom.compile.frontends.arrays.elementwise import choose, fill
from ringloom.compile.frontends.arrays.features import (
    ATTRIBUTES,
    FeatureArray,
    Indexer,
    by_items,
    features_of,
    holding,
    mixing,
    moved,
    plain,
    sample_of,
)
from ringloom.compile.frontends.arrays.imitation import unsupported
from ringloom.compile.frontends.arrays.rebinding import rebound
from ringloom.compile.frontends.tables import algebra
from ringloom.support.errors import CaptureError

_MOVING = "copy drop rename filter set_axis add_prefix add_suffix insert join to_frame squeeze reset_index"
_REDUCING = "sum mean std var prod max min median any all"
_OPERATORS = {
    "add": np.add,
    "sub subtract": np.subtract,
    "mul multiply": np.multiply,
    "div divide truediv": np.divide,
    "pow": np.power,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}


def _bound(method: Callable[..., Any]) -> Callable[[FeatureArray], Any]:
    return lambda x: partial(method, x)


def _own(name: str, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(real, name)(*args, **kwargs)


def _method(name: str, x: FeatureArray, /, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
    """Each of the `_METHODS` first gets a function that gives the sample of its result."""
    result = _METHODS[name](partial(sample_of, _own, name, x, *args, **kwargs), x, *args, **kwargs)
    if not inplace:
        return result
    x._updated(result)
    return None


def _assign(_: object, x: Any, /, **columns: Any) -> Any:
    x = x.copy()
    for name, values in columns.items():
        x[name] = rebound(FeatureArray, values)(x) if callable(values) else values
    return x


def _pop(_: object, x: Any, name: Any) -> Any:
    column = x[name]
    del x[name]
    return column


def _operator(ufunc: np.ufunc, sample: Any, x: Any, other: Any, axis: Any = None) -> Any:
    return by_items(sample(), [x, other], ufunc, axis)


def _clip(sample: Any, x: Any, lower: Any = None, upper: Any = None, *, axis: Any = None) -> Any:
    for ufunc, bound in ((np.maximum, lower), (np.minimum, upper)):
        x = x if bound is None else by_items(sample(), [x, bound], ufunc, axis)
    return x.copy()


def _between(_: object, x: Any, left: Any, right: Any, inclusive: str = "both") -> Any:
    reached = x >= left if inclusive in ("both", "left") else x > left
    return reached & (x <= right if inclusive in ("both", "right") else x < right)


def _where(is_mask: bool, sample: Any, x: Any, cond: Any, other: Any = math.nan, *, axis: Any = 0) -> Any:
    cond, other = (each(x) if callable(each) else each for each in (cond, other))
    return by_items(sample(), [cond, other, x] if is_mask else [cond, x, other], choose, axis)


def _fillna(sample: Any, x: Any, value: Any) -> Any:
    return by_items(sample(), [x, pd.Series(value, dtype=object) if isinstance(value, Mapping) else value], fill)


def _isin(sample: Any, x: Any, values: Any) -> Any:
    if isinstance(values, Mapping):
        raise unsupported("isin with a dict")
    listed = list(map(plain, values))
    found = holding(sample(), elementwise.is_in(features := features_of(x), [listed] * len(features)))
    return found | x.isna() if pd.isna(listed).any() else found


def _table(mapping: Any) -> dict[Any, Any]:
    if hasattr(mapping, "__missing__"):
        raise unsupported("a dict with a default")
    return {key if isinstance(key, int) else plain(key): plain(value) for key, value in mapping.items()}


def _map(sample: Any, x: Any, arg: Any) -> Any:
    if callable(arg):
        return _apply(sample, x, arg)
    table = _table(arg)
    absent = table.pop(math.nan, math.nan)
    if x.ndim == 1 and x.dtype == bool:
        # Beside a missing value, Booleans are floats or objects, and pandas maps only the latter.
        algebra.require_present(features_of(x))
    is_of_codes = bool(table) and all(isinstance(key, str) and key.isdecimal() for key in table)
    if is_of_codes and x.ndim == 1 and x.dtype.kind in "iuf":
        raise CaptureError("map looks for text in a column of numbers. Give that column as text in the calibration")
    return holding(sample(), [algebra.look_up(each, table, math.nan, absent) for each in features_of(x)])


def _replace(sample: Any, x: Any, to_replace: Any, value: Any = ...) -> Any:
    if x.ndim == 2 and isinstance(to_replace, Mapping):
        is_nested = any(isinstance(each, Mapping) for each in to_replace.values())
        if is_nested or value is not ...:
            rest = [] if is_nested else [value]
            return x.assign(**{name: x[name].replace(own, *rest) for name, own in to_replace.items() if name in x})
    if value is not ...:
        old = to_replace if pd.api.types.is_list_like(to_replace) else [to_replace]
        to_replace = dict(zip(old, value if pd.api.types.is_list_like(value) else [value] * len(old), strict=True))
    return holding(sample(), elementwise.replaced(features_of(x), _table(to_replace)))


def _apply(sample: Any, x: Any, func: Any, axis: Any = 0) -> Any:
    """A function of a number, a column or a row that can be traced gives the same on all of them at once."""
    if not callable(func):
        raise unsupported(f"apply({func!r})")
    result, expected = rebound(FeatureArray, func)(x), sample()
    if not isinstance(result, FeatureArray) or result._sample.shape != expected.shape:
        raise CaptureError("apply needs a function that works on whole columns too. Write it with those")
    return holding(expected, features_of(result))


def _reduced(function: Any, sample: Any, x: Any, axis: Any = 0, **options: Any) -> Any:
    """A sum skips missing values. The others refuse the rows that have one."""
    if axis not in (1, "columns"):
        raise mixing(f"{function.__name__} with axis={axis}")
    if options.keys() - {"ddof"}:
        raise unsupported(f"{function.__name__} with {', '.join(options)}")
    features = features_of(x)
    if function is np.sum:
        features = algebra.filled(features, [0.0] * len(features))
    elif function in (np.any, np.all):
        algebra.require_present(features)
    options = {"ddof": 1} | options if function in (np.std, np.var) else {}
    return holding(sample(), features_of(function(holding(x._sample.to_numpy(), features), axis=1, **options)))


_METHODS: dict[str, Callable[..., Any]] = {
    **{name: partial(_operator, ufunc) for names, ufunc in _OPERATORS.items() for name in names.split()},
    **{name: partial(_reduced, getattr(np, name)) for name in _REDUCING.split()},
    **dict.fromkeys(["isna", "isnull"], lambda _, x: FeatureArray.dispatching(pd.isna)(x)),
    **dict.fromkeys(["notna", "notnull"], lambda _, x: ~x.isna()),
    "assign": _assign,
    "pop": _pop,
    "pipe": lambda _, x, func, *args, **kwargs: rebound(FeatureArray, func)(x, *args, **kwargs),
    "select_dtypes": lambda sample, x, *args, **kwargs: x[sample().columns],
    "to_numpy": lambda _, x, dtype=None, copy=False: FeatureArray.dispatching(np.array)(x, dtype),
    "astype": lambda _, x, dtype: x._call(np.astype, (x, dtype), {}),
    "abs": lambda _, x: np.abs(x),
    "round": lambda _, x, decimals=0: np.round(x, decimals),
    "dot": lambda sample, x, other: holding(sample(), features_of(x @ other)),
    "clip": _clip,
    "between": _between,
    "where": partial(_where, False),
    "mask": partial(_where, True),
    "fillna": _fillna,
    "isin": _isin,
    "map": _map,
    "replace": _replace,
    "apply": _apply,
}
ATTRIBUTES |= {
    **{name: _bound(partial(moved, partial(_own, name))) for name in _MOVING.split()},
    **{name: _bound(partial(_method, name)) for name in _METHODS},
    **{name: partial(Indexer, name=name) for name in ("loc", "iloc")},
    "values": FeatureArray._as_array,
}
