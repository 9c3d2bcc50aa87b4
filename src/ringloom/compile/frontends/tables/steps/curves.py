"""Steps that change each column by itself: scalers, fitted curves and bins."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.stats import norm
from sklearn import config_context
from sklearn.utils import check_array
from torch import Tensor

from ringloom.client.columns import Floats
from ringloom.compile.frontends.tables import algebra
from ringloom.compile.frontends.tables.algebra import (
    Features,
    above,
    apply,
    constant,
    negation,
    refuse,
    require_present,
)
from ringloom.compile.frontends.tables.features import Items
from ringloom.compile.frontends.tables.piecewise import Pieces, interpolations, piece_numbers, piecewise
from ringloom.compile.frontends.tables.reading import Data, reads
from ringloom.compile.frontends.tables.table import dense
from ringloom.support.errors import CaptureError

# An exponent nearer to zero than this stands for a logarithm, as its formula would cancel its own digits.
_LEAST_EXPONENT = 1e-6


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


def _rounded(x: Data, dtype: np.dtype) -> Features:
    return algebra.as_float32(x.features) if dtype == np.float32 else x.features


def _refuse_outside(features: Features, low: Any, high: Any) -> None:
    present = algebra.filled(features, np.broadcast_to(low, len(features)).tolist())
    refuse([*negation(above(present, low, inclusive=True)), *above(present, high)])


def _exponents(values: Floats) -> Tensor:
    return constant(np.where(np.abs(values) < _LEAST_EXPONENT, _LEAST_EXPONENT, values))


def _standardisation(step: Any, items: Items) -> tuple[Tensor, Tensor]:
    if not step.standardize:
        return constant(0), constant(1)
    return constant(step._scaler.mean_[items]), constant(step._scaler.scale_[items])


def _box_cox(x: Tensor, exponents: Floats) -> Tensor:
    return (x.log() * _exponents(exponents)).expm1() / _exponents(exponents)


def _inverse_box_cox(y: Tensor, exponents: Floats) -> Tensor:
    return ((y * _exponents(exponents)).log1p() / _exponents(exponents)).exp()


@reads("PowerTransformer")
def _power(step: Any, x: Data) -> Features:
    """Yeo and Johnson's transform is Box and Cox's of 1 + |x|, with the exponent 2 − λ and a minus below zero."""

    def smooth(items: Items, x: Tensor) -> Tensor:
        own, (mean, scale) = step.lambdas_[items], _standardisation(step, items)
        if step.method == "box-cox":
            return (_box_cox(x, own) - mean) / scale
        positive = x.relu()
        return (_box_cox(1 + positive, own) - _box_cox(1 + positive - x, 2 - own) - mean) / scale

    def by_side(items: Items, x: Tensor, is_positive: Tensor) -> Tensor:
        own, (mean, scale) = step.lambdas_[items], _standardisation(step, items)
        high, low = _exponents(own), _exponents(2 - own)
        power = ((x * (2 * is_positive - 1)).log1p() * (is_positive * (high - low) + low)).expm1()
        return (power * (is_positive * (1 / high + 1 / low) - 1 / low) - mean) / scale

    exact = own_arithmetic(step.transform, x.sample)
    if step.method == "box-cox":
        _refuse_outside(x.features, np.finfo(np.float32).tiny, math.inf)
    elif not any(isinstance(each, algebra.Mixed) for each in x.features):
        # A long tail blurs a kink, and not an exact comparison.
        return apply(exact, by_side, x.features, aids=[above(x.features, 0, inclusive=True)])
    return apply(exact, smooth, x.features)


@reads("PowerTransformer", "inverse_transform")
def _inverse_power(step: Any, x: Data) -> Features:
    def smooth(items: Items, x: Tensor) -> Tensor:
        own, (mean, scale) = step.lambdas_[items], _standardisation(step, items)
        y = x * scale + mean
        if step.method == "box-cox":
            return _inverse_box_cox(y, own)
        positive = y.relu()
        return _inverse_box_cox(positive, own) - _inverse_box_cox(positive - y, 2 - own)

    return apply(own_arithmetic(step.inverse_transform, x.sample), smooth, x.features, most_moving=0)


@reads("QuantileTransformer")
def _quantiles(step: Any, x: Data) -> Features:
    exact, dtype = own_arithmetic(step.transform, x.sample), float_type(x.sample)
    return piecewise(_rounded(x, dtype), interpolations(exact, step.quantiles_.T, dtype), exact)


@reads("QuantileTransformer", "inverse_transform")
def _inverse_quantiles(step: Any, x: Data) -> Features:
    exact, dtype = own_arithmetic(step.inverse_transform, x.sample), float_type(x.sample)
    knots = step.references_
    if step.output_distribution == "normal":
        knots = norm.ppf(knots.clip(np.finfo(np.float32).eps / 2, 1 - np.finfo(np.float32).eps / 2))
    return piecewise(_rounded(x, dtype), interpolations(exact, [knots] * len(x.features), dtype), exact)


def isotonic(steps: Sequence[Any], x: Data) -> Features:
    """Each feature through its own isotonic regression, which is constant beyond its ends."""

    def exact(items: Items, y: Floats) -> Floats:
        results = np.full(len(y), np.nan)
        for item in np.unique(items[~np.isnan(y)]):
            step, own = steps[item], (items == item) & ~np.isnan(y)
            results[own] = step.predict(y[own].clip(step.X_min_, step.X_max_))
        return results

    knots = [step.X_thresholds_ for step in steps]
    return piecewise(_rounded(x, knots[0].dtype), interpolations(exact, knots, knots[0].dtype), exact)


@reads("IsotonicRegression", "predict transform")
def _isotonic(step: Any, x: Data) -> Features:
    require_present(x.features)
    if step.out_of_bounds != "clip":
        _refuse_outside(x.features, step.X_min_, step.X_max_)
    return isotonic([step], x)


@reads("SplineTransformer")
def _splines(step: Any, x: Data) -> Features:
    if step.extrapolation == "periodic":
        # Its rows would need the remainder of a division.
        _refuse_outside(x.features, *zip(*(each.t[[each.k, -each.k - 1]] for each in step.bsplines_), strict=True))
        if not all(isinstance(each, algebra.Exact) for each in x.features):
            raise CaptureError("periodic splines have to work on the columns themselves. Move it to the front")
    degree = step.degree
    # The powers that go on outside the knots.
    outer = np.arange(degree + 1) <= {"constant": 0, "linear": 1}.get(step.extrapolation, degree)
    features, pieces = [], []
    for feature, spline in zip(x.features, step.bsplines_, strict=True):
        knots = spline.t[degree : len(spline.t) - degree]
        if step.extrapolation == "error":
            _refuse_outside([feature], knots[0], knots[-1])
        origins = np.array([knots[0], *knots])
        table = np.stack([spline(origins, nu=power) / math.factorial(power) for power in range(degree + 1)], 1)
        table[[0, -1]] *= outer[:, None]
        count = table.shape[2] - (not step.include_bias)
        features += [feature] * count
        pieces += [Pieces(knots, table[..., at]) for at in range(count)]
    if getattr(step, "handle_missing", "error") != "zeros":
        return piecewise(features, pieces)
    present = algebra.filled(features, [each.cuts[0] for each in pieces])
    return algebra.product(piecewise(present, pieces), negation(algebra.missing(features)))


@reads("KBinsDiscretizer")
def _bins(step: Any, x: Data) -> Features:
    """A bin includes its lower edge."""
    require_present(x.features)
    features = _rounded(x, np.dtype(step.dtype or float_type(x.sample)))
    cuts = [np.asarray(edges[1:-1], np.float64) for edges in step.bin_edges_]
    if step.encode == "ordinal":
        return piece_numbers(features, [np.nextafter(each, -math.inf) for each in cuts])
    results: list[Any] = []
    for feature, own in zip(features, cuts, strict=True):
        reached = [1.0, *above([feature] * len(own), own, inclusive=True), 0.0]
        results += algebra.total(reached[:-1], algebra.affine(reached[1:], -1))
    return results
