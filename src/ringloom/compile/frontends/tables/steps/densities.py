"""Models with a density for each class or cluster: naive Bayes, quadratic discriminants, centroids and mixtures."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ringloom.compile.frontends.tables.algebra import (
    Features,
    above,
    computed,
    constant,
    linear,
    look_up,
    negation,
    refuse,
    require_present,
)
from ringloom.compile.frontends.tables.features import Exact, Feature
from ringloom.compile.frontends.tables.reading import Data, labelled, reads
from ringloom.compile.frontends.tables.scores import softmax
from ringloom.compile.frontends.tables.steps.neighbours import closeness
from ringloom.support.errors import CaptureError

Scores = Callable[[Any, Data], Features]
# Of the variances that one column has in different classes.
_WIDEST_RATIO = 1e7


def _log_likelihoods(classes: str) -> Callable[[Scores], Scores]:
    """Enters the readers that follow from the log-likelihood of each class, up to a term that all share."""

    def enter(scores: Scores) -> Scores:
        def label(step: Any, x: Data) -> Data:
            y = scores(step, x)
            return labelled(y, getattr(step, "classes_", range(len(y))))

        def decision(step: Any, x: Data) -> Features:
            y = scores(step, x)
            return linear(y, [-1, 1]) if len(y) == 2 else y

        reads(classes, "predict")(label)
        reads(classes, "decision_function")(decision)
        reads(classes, "predict_proba")(lambda step, x: computed(softmax, scores(step, x)))
        return scores

    return enter


def _possible(offsets: Any) -> Any:
    if not np.isfinite(offsets).all():
        raise CaptureError(
            "it gives some class a probability or a variance of zero. Fit it with priors and smoothing above zero"
        )
    return offsets


def _gaussian(x: Data, means: Any, whiteners: Any, offsets: Any) -> Features:
    """offset − |(x − mean)·whitener|² / 2. Each whitener is a matrix, or the diagonal of one."""
    centres, factors, bias = constant(means), constant(whiteners), constant(_possible(offsets))

    def scores(y: Tensor) -> Tensor:
        if factors.ndim == 2:
            return bias - ((y[:, None] - centres) * factors).square().sum(2) / 2
        white = y @ factors.transpose(0, 1).flatten(1) - (centres[:, None] @ factors).flatten()
        return bias - white.square().unflatten(1, (len(centres), -1)).sum(2) / 2

    return computed(scores, x.features)


@_log_likelihoods("GaussianNB")
def _independent(step: Any, x: Data) -> Features:
    if (step.var_.max(0) > _WIDEST_RATIO * step.var_.min(0)).any():
        raise CaptureError(
            "a column is constant within some class, as where that class lacks a category, so its scores span too "
            "many digits. Fit it with var_smoothing=1e-2, or give such columns to a BernoulliNB"
        )
    return _gaussian(x, step.theta_, step.var_**-0.5, np.log(step.class_prior_) - np.log(step.var_).sum(1) / 2)


@_log_likelihoods("QuadraticDiscriminantAnalysis")
def _quadratic(step: Any, x: Data) -> Features:
    whiteners = np.zeros((len(step.classes_), len(x.features), len(x.features)))
    for own, axes, variances in zip(whiteners, step.rotations_, step.scalings_, strict=True):
        own[:, : len(variances)] = axes / np.sqrt(variances)
    volumes = np.array([np.log(variances).sum() / 2 for variances in step.scalings_])
    return _gaussian(x, step.means_, whiteners, np.log(step.priors_) - volumes)


@_log_likelihoods("BaseMixture")
def _mixture(step: Any, x: Data) -> Features:
    """A component's offset is its own score at its mean."""
    factors, (count, width) = step.precisions_cholesky_, step.means_.shape
    factors = factors[:, None] if step.covariance_type == "spherical" else factors
    shape = (count, width, width) if step.covariance_type in ("full", "tied") else (count, width)
    return _gaussian(
        x, step.means_, np.broadcast_to(factors, shape), step._estimate_weighted_log_prob(step.means_).diagonal()
    )


@_log_likelihoods("NearestCentroid")
def _centroids(step: Any, x: Data) -> Features:
    scales = 1 / np.where(step.within_class_std_dev_ == 0, 1, step.within_class_std_dev_)
    offsets = _possible(2 * np.log(step.class_prior_))
    if step.metric == "euclidean":
        return _gaussian(x, step.centroids_, np.broadcast_to(math.sqrt(2) * scales, step.centroids_.shape), offsets)
    scaled = Data(linear(x.features, np.diag(scales)), None)
    return computed(lambda y: constant(offsets) - y.square(), closeness(scaled, step.centroids_ * scales, step.metric))


@reads("NearestCentroid", "predict")
def _nearest_centroid(step: Any, x: Data) -> Data:
    """Under equal priors it does not scale the columns."""
    is_even = np.allclose(step.class_prior_, 1 / len(step.classes_))
    return labelled(closeness(x, step.centroids_, step.metric) if is_even else _centroids(step, x), step.classes_)


@_log_likelihoods("MultinomialNB")
def _multinomial(step: Any, x: Data) -> Features:
    return linear(x.features, _possible(step.feature_log_prob_), _possible(step.class_log_prior_))


@_log_likelihoods("ComplementNB")
def _complement(step: Any, x: Data) -> Features:
    return linear(x.features, _possible(step.feature_log_prob_))


@_log_likelihoods("BernoulliNB")
def _bernoulli(step: Any, x: Data) -> Features:
    require_present(x.features)
    bits = x.features if step.binarize is None else above(x.features, step.binarize)
    unset = np.log1p(-np.exp(step.feature_log_prob_))
    return linear(bits, _possible(step.feature_log_prob_ - unset), _possible(step.class_log_prior_ + unset.sum(1)))


@_log_likelihoods("CategoricalNB")
def _categorical(step: Any, x: Data) -> Features:
    """It cuts off a code's fraction, so each column adds a staircase with a step at each whole number."""
    steps: list[Feature] = []
    for code, count in zip(x.features, step.n_categories_.tolist(), strict=True):
        if isinstance(code, Exact) and code.is_column and code.source.dtype == "int64":
            code = look_up(code, {each: float(each) for each in range(count)}, math.nan, math.nan)
        require_present([code])
        refuse([*negation(above([code], -1)), *above([code], count, inclusive=True)])
        steps += [1.0, *above([code] * (count - 1), np.arange(1, count), inclusive=True)]
    rises = np.hstack([np.diff(_possible(table), prepend=0) for table in step.feature_log_prob_])
    return linear(steps, rises, _possible(step.class_log_prior_))
