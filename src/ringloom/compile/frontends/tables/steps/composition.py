"""Steps that pass their columns on to other steps, or pick among them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing

from ringloom.client.columns import is_frame
from ringloom.compile.frontends.tables.algebra import Features, apply
from ringloom.compile.frontends.tables.features import Feature
from ringloom.compile.frontends.tables.reading import ANY, Data, read, reads


def picked(x: Data, places: Any) -> Data:
    """The columns at these positions. A single position gives a sample of one axis."""
    return Data([x.features[at] for at in np.ravel(places)], _safe_indexing(x.sample, places, axis=1))


@reads("Pipeline", ANY)
def _pipeline(pipeline: Any, x: Data, method: str) -> Data:
    *first, last = (step for _, step in pipeline.steps)
    calls = [*((step, "transform") for step in first), (last, method)]
    for step, name in [(step, method) for step, _ in reversed(calls)] if method == "inverse_transform" else calls:
        if step not in (None, "passthrough"):
            x = read(step, name, x)
    return x


@reads("ColumnTransformer")
def _by_columns(step: Any, x: Data) -> Features:
    """It finds the columns of a frame by the names that they had when it was fitted."""
    names = getattr(step, "feature_names_in_", None) if is_frame(x.sample) else None
    parts = []
    for name, transformer, columns in step.transformers_:
        places = step._transformer_to_input_indices[name]
        if transformer != "drop" and len(places):
            places = places if names is None else x.sample.columns.get_indexer(names[places]).tolist()
            parts.append((name, transformer, picked(x, places[0] if np.isscalar(columns) else places)))
    return _side_by_side(step, parts)


@reads("FeatureUnion")
def _union(step: Any, x: Data) -> Features:
    return _side_by_side(step, [(name, each, x) for name, each in step.transformer_list if each != "drop"])


def _side_by_side(step: Any, parts: Iterable[tuple[str, Any, Data]]) -> Features:
    features: list[Feature] = []
    for name, transformer, x in parts:
        y = x if transformer == "passthrough" else read(transformer, "transform", x)
        weight = (step.transformer_weights or {}).get(name)
        features += y.features if weight is None else _weighted(y, weight)
    return features


def _weighted(y: Data, weight: float) -> Features:
    dtype = np.result_type(*(y.sample.dtypes if is_frame(y.sample) else [y.sample.dtype]), 1.0)
    return apply(lambda _, x: x.astype(dtype) * weight, None, y.features, line=(weight, 0))


@reads("SelectorMixin")
def _selected(step: Any, x: Data) -> Features:
    return [x.features[at] for at in step.get_support(indices=True)]


@reads("RFE", ANY)
def _eliminated(step: Any, x: Data, method: str) -> Data:
    kept = Data(_selected(step, x), step.transform(x.sample))
    return kept if method == "transform" else read(step.estimator_, method, kept)
