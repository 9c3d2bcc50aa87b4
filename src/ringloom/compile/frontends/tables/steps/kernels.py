"""Steps that are made of kernels and distances: transformers, support vector machines and kernel ridge regression."""

import math
from typing import Any

import numpy as np
import torch

from ringloom.compile.frontends.tables.algebra import Features, above, computed, constant, linear
from ringloom.compile.frontends.tables.machines import (
    coupled,
    kernel,
    pair_weights,
    squared_distances,
    standings,
    votes,
)
from ringloom.compile.frontends.tables.reading import Data, labelled, reads
from ringloom.compile.frontends.tables.table import dense


@reads("_BaseKMeans Birch")
def _distances(step: Any, x: Data) -> Features:
    centres = step.subcluster_centers_ if hasattr(step, "subcluster_centers_") else step.cluster_centers_
    # For a row that lies on a centre, rounding may leave the square just below zero.
    least = 1e-9 * np.var(centres, 0).sum()
    return computed(lambda y: (squared_distances(y, centres) + least).sqrt(), x.features)


@reads("Nystroem")
def _nystroem(step: Any, x: Data) -> Features:
    options = (step.kernel_params or {}) | {name: getattr(step, name) for name in ("gamma", "degree", "coef0")}
    given = {name: value for name, value in options.items() if value is not None}
    values = computed(lambda y: kernel(y, step.components_, step.kernel, **given), x.features)
    return linear(values, step.normalization_)


@reads("KernelCenterer")
def _centred(step: Any, x: Data) -> Features:
    return computed(lambda y: y - y.mean(1, True) + constant(step.K_fit_all_ - step.K_fit_rows_), x.features)


@reads("KernelPCA")
def _kernel_components(step: Any, x: Data) -> Features:
    values = computed(lambda y: kernel(y, step.X_fit_, step.kernel, step.gamma_, step.degree, step.coef0), x.features)
    sizes = np.sqrt(np.where(step.eigenvalues_ > 0, step.eigenvalues_, math.inf))
    return linear(_centred(step._centerer, Data(values, None)), (step.eigenvectors_ / sizes).T)


def _waves(step: Any, features: Features) -> Features:
    phases = linear(features, step.random_weights_.T, step.random_offset_)
    return computed(lambda y: y.cos() * math.sqrt(2 / step.n_components), phases)


@reads("RBFSampler")
def _fourier_features(step: Any, x: Data) -> Features:
    return _waves(step, x.features)


@reads("SkewedChi2Sampler")
def _skewed_features(step: Any, x: Data) -> Features:
    return _waves(step, computed(lambda y: torch.log(y + step.skewedness), x.features))


def _expansion(step: Any, x: Data, vectors: Any, gamma: float | None, weights: Any, offsets: Any = 0.0) -> Features:
    """The weighted sums of the kernel of a row with the vectors."""
    if step.kernel == "linear":
        return linear(x.features, dense(weights) @ dense(vectors), offsets)
    values = computed(lambda y: kernel(y, vectors, step.kernel, gamma, step.degree, step.coef0), x.features)
    return linear(values, weights, offsets)


@reads("KernelRidge", "predict")
def _ridge(step: Any, x: Data) -> Features:
    return _expansion(step, x, step.X_fit_, step.gamma, step.dual_coef_.T)


@reads("SVR NuSVR", "predict")
@reads("OneClassSVM", "decision_function")
def _single(step: Any, x: Data) -> Features:
    return _expansion(step, x, step.support_vectors_, step._gamma, step.dual_coef_, step.intercept_)


@reads("OneClassSVM", "predict")
def _is_normal(step: Any, x: Data) -> Data:
    return labelled(_single(step, x), [-1, 1])


def _contests(step: Any, x: Data) -> Features:
    """A decision for each pair of classes, which is positive for the first."""
    weights = pair_weights(constant(step._dual_coef_), torch.tensor(step.n_support_))
    return _expansion(step, x, step.support_vectors_, step._gamma, weights, step._intercept_)


@reads("BaseSVC", "decision_function")
def _decisions(step: Any, x: Data) -> Features:
    if len(step.classes_) == 2:
        return _single(step, x)
    decisions = _contests(step, x)
    if step.decision_function_shape == "ovo":
        return decisions
    return standings(above(decisions, 0, inclusive=True), decisions, len(step.classes_))


@reads("BaseSVC", "predict")
def _label(step: Any, x: Data) -> Data:
    if (count := len(step.classes_)) == 2 or step.break_ties:
        return labelled(_decisions(step, x), step.classes_)
    return labelled(computed(lambda y: votes(y > 0, count), _contests(step, x)), step.classes_)


@reads("BaseSVC", "predict_proba")
def _probabilities(step: Any, x: Data) -> Features:
    slopes, offsets = constant(step._probA), constant(step._probB)
    return computed(lambda y: coupled((-y * slopes - offsets).sigmoid(), len(step.classes_)), _contests(step, x))
