"""Steps that look up the cells of each column: to fill in or mark the missing ones, or to encode categories."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ringloom.compile.frontends.tables.algebra import (
    Features,
    among,
    filled,
    look_up,
    missing,
    one_hot,
    require_present,
    where,
)
from ringloom.compile.frontends.tables.features import Exact, Feature, Value, is_nan
from ringloom.compile.frontends.tables.reading import Data, reads
from ringloom.compile.frontends.tables.table import dense


def plain(value: Any) -> Value:
    """A fitted category or statistic as the value of a feature."""
    value = value.item() if isinstance(value, np.generic) else value
    return np.nan if pd.isna(value) else value


def expect_none(features: Features) -> None:
    """Notes that the model's own missing value in these columns is None, and not NaN."""
    for feature in features:
        if isinstance(feature, Exact) and feature.source.dtype in ("category", "bool"):
            feature.source.blank = None


def _marked(features: Features, marker: Any, of_objects: bool) -> Features:
    """Among objects, the marker NaN does not find None."""
    if not pd.isna(marker):
        return among(features, [[plain(marker)]] * len(features))
    if marker is None:
        expect_none(features)
    passes_none = of_objects and is_nan(marker)
    return missing([0.0 if passes_none and isinstance(x, Exact) and x.source.blank is None else x for x in features])


@reads("SimpleImputer")
def _imputed(step: Any, x: Data) -> Features:
    """It drops the columns that had no value when it was fitted."""
    kept = np.flatnonzero((step.statistics_ == step.statistics_) | step.keep_empty_features).tolist()
    features = [x.features[at] for at in kept]
    fills = list(map(plain, step.statistics_[kept].astype(getattr(step, "_fill_dtype", step.statistics_.dtype))))
    of_objects = step._fit_dtype.kind == "O"
    marks = _marked(features, step.missing_values, of_objects)
    results = filled(features, fills, marks) if pd.isna(step.missing_values) else where(marks, fills, features)
    indicated = [x.features[at] for at in step.indicator_.features_] if step.add_indicator else []
    return [*results, *_marked(indicated, step.missing_values, of_objects)]


@reads("MissingIndicator")
def _indicated(step: Any, x: Data) -> Features:
    return _marked([x.features[at] for at in step.features_], step.missing_values, dense(x.sample).dtype == object)


def encoded(feature: Feature, categories: Sequence[Any], entries: Sequence[Value], unknown: Value) -> Feature:
    """The entry of a feature's category. One of the categories may be the missing value."""
    pairs = list(zip(map(plain, categories), entries, strict=True))
    blanks = [entry for category, entry in pairs if is_nan(category)]
    if len(blanks) > 1:
        # It tells None from NaN, which a client does not.
        require_present([feature])
    elif any(category is None for category in categories):
        expect_none([feature])
    table = {category: entry for category, entry in pairs if not is_nan(category)}
    is_text = any(isinstance(category, str) for category in table)
    if is_text and isinstance(feature, Exact) and feature.is_column and not feature.source.spread:
        # pandas gives floats to a column that has no value at all.
        feature.source.dtype = "category"
    result: Feature = look_up(feature, table, unknown, blanks[0] if blanks else unknown)
    return result


def _codes(step: Any, counts_nan: bool) -> Iterator[tuple[list[int], int]]:
    """For each column, the code of each category; and the last code, which infrequent ones share, or else −1."""
    rare = getattr(step, "infrequent_categories_", [None] * len(step.categories_))
    for categories, own in zip(step.categories_, rare, strict=True):
        infrequent = set(map(repr, () if own is None else own))
        is_rare = np.array([repr(category) in infrequent for category in categories])
        is_counted = ~is_rare & (counts_nan | (categories == categories))
        last = int(is_counted.sum()) if is_rare.any() else -1
        yield np.where(is_rare, last, np.cumsum(is_counted) - 1).tolist(), last


@reads("OneHotEncoder")
def _one_hot(step: Any, x: Data) -> Features:
    results = []
    dropped = [None] * len(x.features) if step.drop_idx_ is None else step.drop_idx_
    for feature, categories, (codes, last), drop in zip(
        x.features, step.categories_, _codes(step, counts_nan=True), dropped, strict=True
    ):
        unknown = {"error": math.nan, "ignore": -1}.get(step.handle_unknown, last)
        code = encoded(feature, categories, codes, unknown)
        require_present([code])
        results += [each for at, each in enumerate(one_hot(code, max(codes) + 1)) if drop is None or at != codes[drop]]
    return results


@reads("OrdinalEncoder")
def _ordinal(step: Any, x: Data) -> Features:
    results = []
    for feature, categories, (codes, _) in zip(
        x.features, step.categories_, _codes(step, counts_nan=False), strict=True
    ):
        if step.handle_unknown == "error":
            require_present([encoded(feature, categories, codes, math.nan)])
        pairs = zip(categories, codes, strict=True)
        entries = [step.encoded_missing_value if each is not None and is_nan(plain(each)) else at for each, at in pairs]
        results.append(encoded(feature, categories, entries, plain(step.unknown_value)))
    return results


@reads("TargetEncoder")
def _by_target(step: Any, x: Data) -> Features:
    """With more than two classes, each column gives a result for each class."""
    means, encodings = np.ravel(step.target_mean_).tolist(), iter(step.encodings_)
    return [
        encoded(feature, categories, next(encodings).tolist(), mean)
        for feature, categories in zip(x.features, step.categories_, strict=True)
        for mean in means
    ]
