"""Transformers that mix the columns of a row: projections, norms and products."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ringloom.compile.frontends.tables.algebra import Features, computed, linear, product, require_present
from ringloom.compile.frontends.tables.features import Feature
from ringloom.compile.frontends.tables.reading import Data, reads
from ringloom.compile.frontends.tables.table import dense
from ringloom.support.errors import CaptureError


def projected(x: Data, matrix: Any, mean: Any, offsets: Any = 0.0) -> Features:
    """matrix · (x − mean) + offsets. The mean may be None."""
    return linear(x.features, matrix, offsets if mean is None else offsets - dense(matrix) @ np.ravel(mean))


@reads("TruncatedSVD BaseRandomProjection NeighborhoodComponentsAnalysis FastICA")
def _components(step: Any, x: Data) -> Features:
    return projected(x, step.components_, getattr(step, "mean_", None))


@reads("_BasePCA")
def _principal(step: Any, x: Data) -> Features:
    deviations = np.sqrt(step.explained_variance_).clip(np.finfo(step.components_.dtype).eps)
    return projected(x, step.components_ / (deviations[:, None] if step.whiten else 1), step.mean_)


@reads("FactorAnalysis")
def _factors(step: Any, x: Data) -> Features:
    weighted = step.components_ / step.noise_variance_
    return projected(x, np.linalg.solve(np.eye(len(weighted)) + weighted @ step.components_.T, weighted), step.mean_)


@reads("_BaseSparsePCA")
def _sparse_components(step: Any, x: Data) -> Features:
    own = step.components_
    return projected(x, np.linalg.solve(own @ own.T + step.ridge_alpha * np.eye(len(own)), own), step.mean_)


@reads("FeatureAgglomeration")
def _pooled(step: Any, x: Data) -> Features:
    if step.pooling_func not in (np.mean, np.sum):
        raise CaptureError("its pooling_func is neither np.mean nor np.sum. Use one of those")
    members = np.unique(step.labels_)[:, None] == step.labels_
    return linear(x.features, members / (members.sum(1, keepdims=True) if step.pooling_func is np.mean else 1))


@reads("BernoulliRBM")
def _hidden(step: Any, x: Data) -> Features:
    return computed(torch.sigmoid, linear(x.features, step.components_, step.intercept_hidden_))


def _normalised(features: Features, norm: str | None) -> Features:
    return (
        computed(lambda y: F.normalize(y, {"l1": 1, "l2": 2, "max": torch.inf}[norm]), features) if norm else features
    )


@reads("Normalizer")
def _normalizer(step: Any, x: Data) -> Features:
    return _normalised(x.features, step.norm)


@reads("TfidfTransformer")
def _weighted_counts(step: Any, x: Data) -> Features:
    if step.sublinear_tf:
        raise CaptureError("its sublinear_tf is not supported. Fit it without")
    weights = step.idf_ if step.use_idf else np.ones(len(x.features))
    return _normalised(linear(x.features, np.diag(weights)), step.norm)


@reads("PolynomialFeatures")
def _monomials(step: Any, x: Data) -> Features:
    """A monomial is the product of its two halves, so the degree d takes log₂ d levels."""
    require_present(x.features)
    wanted = [tuple(np.repeat(np.arange(len(powers)), powers).tolist()) for powers in step.powers_]
    known: dict[tuple[int, ...], Feature] = {(at,): each for at, each in enumerate(x.features)}
    known[()] = 1.0

    def make(monomials: list[tuple[int, ...]]) -> None:
        if new := [each for each in dict.fromkeys(monomials) if each not in known]:
            halves = [each[: len(each) // 2] for each in new], [each[len(each) // 2 :] for each in new]
            make(halves[0] + halves[1])
            known.update(zip(new, product(*([known[each] for each in side] for side in halves)), strict=True))

    make(wanted)
    return [known[each] for each in wanted]
