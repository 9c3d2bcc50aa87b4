"""Kernel functions and distances, and the transformers that are made of them."""

import math
from typing import Any

import numpy as np
import torch

from ringloom.compile.frontends.tables.algebra import Features, computed, constant, linear
from ringloom.compile.frontends.tables.machines import kernel, squared_distances
from ringloom.compile.frontends.tables.reading import Data, reads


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
