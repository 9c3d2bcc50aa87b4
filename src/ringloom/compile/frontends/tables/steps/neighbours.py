"""Models that go by a row's distances: to the rows that they were fitted on, or to the centres of clusters."""

from typing import Any

import numpy as np
from torch import Tensor

from ringloom.client.columns import Floats
from ringloom.compile.frontends.tables.algebra import Features, computed, constant, linear
from ringloom.compile.frontends.tables.machines import squared_distances
from ringloom.compile.frontends.tables.reading import Data, labelled, reads
from ringloom.compile.frontends.tables.scores import normalised, ranks, softmax
from ringloom.compile.frontends.tables.table import dense
from ringloom.support.errors import CaptureError

# To find the nearest rows, the server compares the distances of all pairs of them.
_MOST_RANKED = 256
# Rows that differ in one flag lie exactly on a radius of 1, and rounding must not put them outside.
_JUST_OVER = 1 + 1e-13


def closeness(x: Data, vectors: Any, metric: Any = "euclidean") -> Features:
    """Minus the Manhattan distance to each vector; or minus the squared Euclidean one, up to a term that all share."""
    own = dense(vectors).astype(np.float64)
    if metric in ("manhattan", "cityblock", "l1"):
        return computed(lambda y: -(y[:, None] - constant(own)).abs().sum(2), x.features)
    _require_euclidean(metric, "the Euclidean or the Manhattan one")
    centred = own - own.mean(0)
    return linear(x.features, 2 * centred, -(centred * (own + own.mean(0))).sum(1))


def _require_euclidean(metric: Any, choices: str = "the Euclidean one") -> None:
    if metric not in ("euclidean", "l2"):
        raise CaptureError(f"its metric is {metric!r}. Fit it with {choices}")


@reads("KMeans MiniBatchKMeans MeanShift AffinityPropagation", "predict")
def _cluster(step: Any, x: Data) -> Data:
    return labelled(closeness(x, step.cluster_centers_), range(step.cluster_centers_.shape[0]))


def _nearest(x: Data, search: Any, targets: Floats) -> Features:
    """The mean of the targets of the nearest rows."""
    rows = dense(search._fit_X)
    if len(rows) > _MOST_RANKED:
        raise CaptureError(
            f"it was fitted on more than {_MOST_RANKED} rows, and the server would have to compare the distances of "
            "all their pairs. Fit it on fewer, or use a model with a kernel, such as SVC or KernelRidge"
        )
    if len(np.unique(rows, axis=0)) < len(np.unique(np.hstack([rows, targets]), axis=0)):
        raise CaptureError(
            "some rows that it was fitted on are equal and have different targets, so which of them it counts as "
            "nearest is arbitrary. Merge those rows, and fit it again"
        )
    _require_euclidean(search.effective_metric_)
    chosen = computed(lambda y: ranks(-y) < search.n_neighbors, closeness(x, rows))
    return linear(chosen, targets.T / search.n_neighbors)


def _within_radius(x: Data, step: Any, targets: Floats, outlier: Floats | None) -> Features:
    """The mean of the targets of the rows within the radius. Without an `outlier`, the guard flags a row with none."""
    _require_euclidean(step.effective_metric_)

    def mean(y: Tensor) -> Tensor:
        is_near = squared_distances(y, step._fit_X) <= step.radius**2 * _JUST_OVER
        count, total = is_near.sum(1, True), is_near.double() @ constant(targets)
        if outlier is None:
            return total / count
        is_alone = count < 1
        return (total + is_alone * constant(outlier)) / (count + is_alone)

    return computed(mean, x.features)


def _mean_target(step: Any, x: Data, targets: Floats, outlier: Floats | None = None) -> Features:
    if step.weights not in (None, "uniform"):
        raise CaptureError(
            "its weights are not uniform, and 1 / distance has a pole at each row that it was fitted on. Fit it with "
            "weights='uniform'"
        )
    return _nearest(x, step, targets) if step.radius is None else _within_radius(x, step, targets, outlier)


@reads("KNeighborsRegressor RadiusNeighborsRegressor", "predict")
def _regression(step: Any, x: Data) -> Features:
    return _mean_target(step, x, step._y.reshape(len(step._y), -1))


@reads("KNeighborsClassifier RadiusNeighborsClassifier", "predict_proba")
def _shares(step: Any, x: Data) -> Features:
    if step.outputs_2d_:
        raise CaptureError("it has several targets. Fit one for each, or wrap it in a MultiOutputClassifier")
    label = getattr(step, "outlier_label_", None)
    return _mean_target(step, x, np.eye(len(step.classes_))[step._y], label and step.classes_ == label[0])


@reads("KNeighborsClassifier RadiusNeighborsClassifier", "predict")
def _majority(step: Any, x: Data) -> Data:
    shares, label = _shares(step, x), getattr(step, "outlier_label_", None)
    if label is None or label[0] in step.classes_.tolist():
        return labelled(shares, step.classes_)
    return labelled([*shares, *linear(shares, -np.ones(len(shares)), 1)], [*step.classes_, label[0]])


@reads("BaseLabelPropagation", "predict_proba", predicts=True)
def _propagated(step: Any, x: Data) -> Features:
    """A row that no label has reached has a distribution of zeros, and takes no part."""
    distributions = step.label_distributions_
    is_reached = distributions.any(1)
    if step.kernel == "knn":
        shares = _nearest(x, step.nn_fit, distributions)
        return shares if is_reached.all() else computed(normalised, shares)
    if step.kernel != "rbf":
        raise CaptureError("its kernel is a function of your own. Fit it with kernel='rbf' or 'knn'")
    weights = computed(lambda y: softmax(step.gamma * y), closeness(x, step.X_[is_reached]))
    return linear(weights, distributions[is_reached].T)
