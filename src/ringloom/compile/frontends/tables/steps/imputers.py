"""Steps that fill in or mark the missing values of each column."""

from typing import Any

import numpy as np
import pandas as pd

from ringloom.compile.frontends.tables.algebra import Features, among, filled, missing, where
from ringloom.compile.frontends.tables.features import Exact, Value, is_nan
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
