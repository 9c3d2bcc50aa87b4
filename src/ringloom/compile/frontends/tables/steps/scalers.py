"""Steps that change each column by itself, and are monotone by their type."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn import config_context
from sklearn.utils import check_array

from ringloom.client.columns import Floats
from ringloom.compile.frontends.tables.algebra import Features, above, apply, constant, require_present
from ringloom.compile.frontends.tables.features import Items
from ringloom.compile.frontends.tables.reading import Data, reads
from ringloom.compile.frontends.tables.table import dense


def float_type(sample: Any) -> np.dtype:
    """The dtype in which scikit-learn computes on such a table."""
    floats = (np.float64, np.float32)
    return np.dtype(check_array(sample, accept_sparse=True, dtype=floats, ensure_all_finite=False).dtype)


def own_arithmetic(transform: Callable[[Any], Any], sample: Any) -> Callable[[Items, Floats], Floats]:
    """A step's own code as the `exact` of an operation whose items are its columns, so that its last bits are kept."""
    filler = dense(sample)[0]
    filler = np.where(pd.isna(filler), np.nan, filler).astype(float_type(sample))

    def exact(items: Items, x: Floats) -> Floats:
        order = np.argsort(items, kind="stable")
        rows = np.empty_like(items)
        rows[order] = np.arange(len(items)) - np.searchsorted(items[order], items[order])
        table = np.tile(filler, (rows.max() + 1, 1))
        table[rows, items] = x
        with config_context(assume_finite=True), warnings.catch_warnings(action="ignore"):
            y = transform(sparse.csr_array(table) if sparse.issparse(sample) else table)
        return dense(y)[rows, items]

    return exact


def _line(step: Any) -> tuple[ArrayLike, ArrayLike]:
    if hasattr(step, "min_"):
        return step.scale_, step.min_
    scale = np.asarray(1.0 if step.scale_ is None else step.scale_, np.float64)
    center = step.mean_ if getattr(step, "with_mean", False) else getattr(step, "center_", None)
    return 1 / scale, 0 if center is None else -center / scale


@reads("StandardScaler RobustScaler MinMaxScaler MaxAbsScaler")
def _scaled(step: Any, x: Data) -> Features:
    exact, line = own_arithmetic(step.transform, x.sample), _line(step)
    if not getattr(step, "clip", False):
        return apply(exact, None, x.features, line=line)
    slopes, offsets = (np.broadcast_to(each, len(x.features)) for each in line)
    low, high = map(float, getattr(step, "feature_range", (-1, 1)))
    return apply(exact, lambda at, x: (x * constant(slopes[at]) + constant(offsets[at])).clamp(low, high), x.features)


@reads("StandardScaler RobustScaler MinMaxScaler MaxAbsScaler", "inverse_transform")
def _unscaled(step: Any, x: Data) -> Features:
    slopes, offsets = map(np.asarray, _line(step))
    return apply(
        own_arithmetic(step.inverse_transform, x.sample), None, x.features, line=(1 / slopes, -offsets / slopes)
    )


@reads("Binarizer")
def _binarized(step: Any, x: Data) -> Features:
    require_present(x.features)
    return above(x.features, float_type(x.sample).type(step.threshold))
