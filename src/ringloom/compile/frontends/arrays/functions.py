"""The functions of NumPy, SciPy and pandas that are no ufuncs, on imitations whose rows hold features."""

import inspect
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ringloom.compile.frontends.arrays import elementwise
from ringloom.compile.frontends.arrays.elementwise import choose, fill
from ringloom.compile.frontends.arrays.features import (
    FUNCTIONS,
    FeatureArray,
    by_items,
    counted,
    features_of,
    holding,
    is_pandas,
    mixing,
    moved,
    plain,
    sample_of,
)
from ringloom.compile.frontends.arrays.imitation import MAKERS, MASKED, unsupported
from ringloom.compile.frontends.arrays.tensors import TensorArray, tensor_of
from ringloom.compile.frontends.tables import algebra
from ringloom.compile.frontends.tables.algebra import Features
from ringloom.support import trees
from ringloom.support.errors import CaptureError

_MOVING = (
    "concatenate stack hstack vstack column_stack append insert delete split hsplit ravel squeeze copy expand_dims "
    "atleast_1d atleast_2d transpose swapaxes moveaxis take tile repeat flip fliplr roll DataFrame Series concat"
)
_ALONG_AN_AXIS = (
    "sum mean average std var prod max min amax amin ptp median quantile percentile norm cumsum cumprod diff sort "
    "argmax argmin any all softmax log_softmax logsumexp"
)
# NumPy calls a frame's own method for these.
_LEFT_TO_PANDAS = ("sum", "mean", "std", "var", "prod", "max", "min")


def _where(function: Any, condition: Any, *choices: Any) -> FeatureArray:
    if not choices:
        raise CaptureError(MASKED)
    condition = FeatureArray.dispatching(np.asarray)(condition, bool)
    return by_items(sample_of(function, condition, *choices), [condition, *choices], choose)


def _astype(_: object, x: FeatureArray, dtype: Any) -> FeatureArray:
    sample = x._sample.astype(dtype)
    before, after = (np.asarray(each, object).flat for each in (x._sample, sample))
    if any(
        isinstance(new, str) and not (isinstance(old, str) or pd.isna(old))
        for old, new in zip(before, after, strict=True)
    ):
        raise CaptureError(
            "it turns numbers into text, which the server cannot. Compare or encode the numbers themselves"
        )
    return by_items(sample, [x], elementwise.cast)


def _each(rule: Callable[..., Features], function: Any, x: FeatureArray, *args: Any, **kwargs: Any) -> FeatureArray:
    """A function of one imitation and of constants. `rule` takes the features in its place."""
    if FeatureArray._takes(None, trees.leaves([args, kwargs])):
        raise mixing(f"a further argument of {function.__name__}")
    return holding(sample_of(function, x, *args, **kwargs), rule(features_of(x), *args, **kwargs))


def _bins(function: Any, x: FeatureArray, bins: Any, *args: Any, **kwargs: Any) -> FeatureArray:
    def rule(features: Features, *args: Any, **kwargs: Any) -> Features:
        return elementwise.binned(lambda values: list(map(plain, function(values, *args, **kwargs))), bins, features)

    return _each(rule, function, x, bins, *args, **kwargs)


def _made(function: Any, shape: Any, *args: Any, **kwargs: Any) -> FeatureArray:
    function = {"empty": np.zeros, "empty_like": np.zeros_like}.get(function.__name__, function)
    if function in (np.full, np.full_like) and FeatureArray._takes(None, [*args, *kwargs.values()]):
        raise unsupported(f"np.{function.__name__} with a computed value")
    sample = sample_of(function, counted(shape), *args, **kwargs)
    return FeatureArray(sample, sample.astype(object))


def _validated(function: Any, *args: Any, **kwargs: Any) -> FeatureArray:
    """The checks of scikit-learn give an array."""
    (x,) = (each for each in trees.leaves([args, kwargs]) if isinstance(each, FeatureArray))
    sample = sample_of(function, *args, **kwargs)
    if is_pandas(sample):
        return x
    if kwargs.get("ensure_all_finite", True) is True:
        algebra.require_present(features_of(x))
    return x._as_array().astype(sample.dtype)


def _by_rows(function: Any, *args: Any, **kwargs: Any) -> FeatureArray:
    """A function that is known to treat each row by itself, as PyTorch code."""
    sample = sample_of(function, *args, **kwargs)
    inputs = [x for x in trees.leaves([args, kwargs]) if isinstance(x, FeatureArray)]
    tails = [x.shape[1:] for x in inputs]

    def on_tensors(*tensors: Tensor) -> Tensor:
        arrays = {id(x): TensorArray(y.reshape(-1, *tail)) for x, y, tail in zip(inputs, tensors, tails, strict=True)}
        own, named = trees.map_leaves(lambda x: arrays.get(id(x), x), (args, kwargs))
        result = tensor_of(TensorArray.dispatching(function)(*own, **named))
        if result.shape != (len(tensors[0]), *sample.shape[1:]):
            raise mixing(function.__name__)
        return result.reshape(len(result), -1)

    return holding(sample, algebra.computed(on_tensors, *map(features_of, inputs)))


def _along_an_axis(function: Any, x: FeatureArray, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(function).bind(x, *args, **kwargs)
    bound.apply_defaults()
    axis = bound.arguments["axis"]
    if axis is None or not (np.ravel(axis) % x.ndim).all() or FeatureArray._takes(None, trees.leaves([args, kwargs])):
        raise mixing(f"{function.__name__} with axis={axis}")
    if function in (np.any, np.all) and x.ndim == 2:
        found = reduce(np.logical_or if function is np.any else np.logical_and, x._as_array().astype(bool).T)
        return holding(sample_of(function, x, *args, **kwargs), features_of(found))
    if is_pandas(x) and function.__name__ in _LEFT_TO_PANDAS:
        options = {"ddof": bound.arguments["ddof"]} if "ddof" in bound.arguments else {}
        return getattr(x, function.__name__)(axis=1, **options)
    return _by_rows(function, x._as_array(), *args, **kwargs)


def _product(function: Any, x: Any, weights: Any) -> FeatureArray:
    if not isinstance(x, FeatureArray) or x.ndim < 2 or isinstance(weights, FeatureArray) or np.ndim(weights) > 2:
        raise mixing("a product other than rows @ constants")
    if isinstance(x, pd.DataFrame) and is_pandas(weights):
        weights = weights.loc[x.columns]
    return _by_rows(function, x._as_array(), np.asarray(weights, float))


def _einsum(function: Any, subscripts: str, *operands: Any, **options: Any) -> FeatureArray:
    """The first index of the result has to be that of the rows, and of nothing else."""
    inputs, _, output = subscripts.replace(" ", "").partition("->")
    for own, x in zip(inputs.split(","), operands, strict=True):
        if not output[:1].isalpha() or own.rfind(output[0]) != (0 if isinstance(x, FeatureArray) else -1):
            raise mixing(f"einsum({subscripts!r})")
    return _by_rows(function, subscripts, *operands, **options)


FUNCTIONS |= {
    **dict.fromkeys(_MOVING.split(), moved),
    **dict.fromkeys(_ALONG_AN_AXIS.split(), _along_an_axis),
    **dict.fromkeys([*MAKERS, *(f"{name}_like" for name in MAKERS)], _made),
    **dict.fromkeys(["check_array", "validate_data"], _validated),
    **dict.fromkeys(["matmul", "dot"], _product),
    **dict.fromkeys(["digitize", "cut"], _bins),
    "reshape": lambda function, a, shape, **options: moved(function, a, counted(shape), **options),
    "einsum": _einsum,
    "where": _where,
    "astype": _astype,
    "round": lambda _, a, decimals=0: np.rint(a * 10.0**decimals) / 10.0**decimals,
    "nan_to_num": lambda function, x, *, nan=0.0, **_: by_items(sample_of(function, x, nan=nan), [x, nan], fill),
    "isna": partial(_each, algebra.missing),
    "notna": lambda _, x: ~_each(algebra.missing, pd.isna, x),
    "isin": partial(_each, lambda x, values: elementwise.is_in(x, [list(map(plain, values))] * len(x))),
}
