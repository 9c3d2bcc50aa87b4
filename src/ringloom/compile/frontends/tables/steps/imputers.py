"""Steps that fill in or mark the missing values of each column."""

from typing import Any

import numpy as np
import pandas as pd

from ringloom.compile.frontends.tables.algebra import Features, among, filled, missing, where
from ringloom.compile.frontends.tables.features import Exact, Value
from ringloom.compile.frontends.tables.reading import Data, reads


def plain(value: Any) -> Value:
    """A fitted category or statistic as the value of a feature."""
    value = value.item() if isinstance(value, np.generic) else value
    return np.nan if pd.isna(value) else value


def expect_none(features: Features) -> None:
    """Notes that the model's own missing value in these columns is None, and not NaN."""
    for feature in features:
        if isinstance(feature, Exact) and feature.source.dtype in ("category", "bool"):
            feature.source.blank = None


def _marked(features: Features, marker: Any) -> Features:
    if marker is None:
        expect_none(features)
    return missing(features) if pd.isna(marker) else among(features, [[plain(marker)]] * len(features))


@reads("SimpleImputer")
def _imputed(step: Any, x: Data) -> Features:
    """It drops the columns that had no value when it was fitted."""
    kept = np.flatnonzero(~pd.isna(step.statistics_) | step.keep_empty_features).tolist()
    features = [x.features[at] for at in kept]
    fills = list(map(plain, step.statistics_[kept].astype(getattr(step, "_fill_dtype", step.statistics_.dtype))))
    marks = _marked(features, step.missing_values)
    results = filled(features, fills) if pd.isna(step.missing_values) else where(marks, fills, features)
    return [*results, *(_indicated(step.indicator_, x) if step.add_indicator else ())]


@reads("MissingIndicator")
def _indicated(step: Any, x: Data) -> Features:
    return _marked([x.features[at] for at in step.features_], step.missing_values)
