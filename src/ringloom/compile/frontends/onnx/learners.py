"""The operators of `ai.onnx.ml` other than trees: linear models, support vector machines and scalers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.compile.frontends.model.reference import Labelled
from ringloom.compile.frontends.onnx.operators.table import OPERATORS, chosen, defines, tensor
from ringloom.compile.frontends.tables.algebra import constant
from ringloom.compile.frontends.tables.machines import coupled, kernel, pair_weights, votes

_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "LOGISTIC": torch.sigmoid,
    "SOFTMAX": lambda scores: scores.softmax(-1),
}


def transformed(scores: Tensor, post_transform: str) -> Tensor:
    """A score that is alone in its row stays as it is, as in onnxruntime."""
    transform = chosen(_TRANSFORMS, post_transform, "post_transform")
    return (transform(scores) if scores.shape[-1] > 1 else scores).float()


def _for_both(score: Tensor, post_transform: str, total: float) -> Tensor:
    """The scores of two classes, from the one for the second. They add up to `total`, or as probabilities to 1."""
    if chosen(_TRANSFORMS, post_transform, "post_transform") is torch.sigmoid:
        score, total = score.sigmoid(), 1
    return torch.cat([total - score, score], 1).float()


def _best(scores: Tensor, labels: Any) -> Labelled:
    return Labelled(scores.float().argmax(1), np.array(labels))


def _second_if_positive(score: Tensor, labels: Any) -> Labelled:
    return _best(torch.cat([-score, score], 1), labels)


def classified(scores: Tensor, post_transform: str, labels: Any, threshold: float = 0.0) -> tuple[Labelled, Tensor]:
    """The label and the scores of each row. With two classes, one score may stand for the second."""
    if scores.shape[1] == 1 and len(labels) == 2:
        return _second_if_positive(scores - threshold, labels), _for_both(scores, post_transform, 2 * threshold)
    return _best(scores, labels), transformed(scores, post_transform)


def _rows(x: Tensor) -> Tensor:
    return (x if x.ndim > 1 else x[None]).double()


@defines("LinearRegressor")
def _regress(
    x: Tensor, coefficients: Any, intercepts: Any = (), targets: int = 1, post_transform: str = "NONE"
) -> Tensor:
    scores = F.linear(_rows(x), constant(coefficients).reshape(targets, -1))
    return transformed(scores + constant(intercepts if len(intercepts) == targets else 0), post_transform)


@defines("LinearClassifier")
def _classify(
    x: Tensor,
    coefficients: Any,
    intercepts: Any = 0,
    classlabels_ints: Any = None,
    classlabels_strings: Any = None,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> Any:
    scores = F.linear(_rows(x), constant(coefficients).reshape(-1, x.shape[-1])) + constant(intercepts)
    labels = classlabels_ints or classlabels_strings
    if scores.shape[1] == 1:
        return _second_if_positive(scores, labels), _for_both(scores, post_transform, 1)
    return classified(scores, post_transform, labels)


def _kernel(x: Tensor, support_vectors: Any, kernel_type: str, kernel_params: Any) -> Tensor:
    """The kernel function of each row with each support vector."""
    gamma, offset, degree = kernel_params
    return kernel(_rows(x), np.reshape(support_vectors, (-1, x.shape[-1])), kernel_type.lower(), gamma, degree, offset)


@defines("SVMRegressor")
def _regress_by_vectors(
    x: Tensor,
    coefficients: Any,
    rho: Any,
    support_vectors: Any = None,
    kernel_type: str = "LINEAR",
    kernel_params: Any = (0, 0, 0),
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Tensor:
    features = _kernel(x, support_vectors, kernel_type, kernel_params) if n_supports else _rows(x)
    scores = F.linear(features, constant(coefficients)[None]) + rho[0]
    return transformed(2.0 * (scores > 0) - 1 if one_class else scores, post_transform)


@defines("SVMClassifier")
def _classify_by_vectors(
    x: Tensor,
    coefficients: Any,
    rho: Any,
    support_vectors: Any = None,
    vectors_per_class: Any = (),
    classlabels_ints: Any = None,
    classlabels_strings: Any = None,
    kernel_type: str = "LINEAR",
    kernel_params: Any = (0, 0, 0),
    prob_a: Any = None,
    prob_b: Any = None,
    post_transform: str = "NONE",
) -> Any:
    """One decision for each pair of classes, which is positive for the first, and then a vote, as in LIBSVM."""
    labels = np.array(classlabels_ints or classlabels_strings)
    if not any(vectors_per_class):
        return _classify_without_vectors(x, coefficients, rho[0], labels, post_transform)
    count = len(vectors_per_class)
    weights = pair_weights(constant(coefficients).reshape(count - 1, -1), torch.tensor(vectors_per_class))
    decisions = F.linear(_kernel(x, support_vectors, kernel_type, kernel_params), weights) + constant(rho)
    tally = torch.cat([decisions, -decisions], 1) if count == 2 else votes(decisions > 0, count)
    if prob_a:
        wins = (-decisions * constant(prob_a) - constant(prob_b)).sigmoid()
        scores = transformed(coupled(wins, count), post_transform)
    elif count == 2:
        scores = _for_both(decisions, post_transform, 0 if post_transform == "NONE" else 1)
    else:
        scores = transformed(decisions, post_transform)
    return _best(tally, labels), scores


def _classify_without_vectors(x: Tensor, coefficients: Any, rho: float, labels: Any, post_transform: str) -> Any:
    """A linear score for each class. Of two classes, onnxruntime also takes the second if the first scores high."""
    scores = F.linear(_rows(x), constant(coefficients).reshape(len(labels), -1)) + rho
    if len(labels) != 2:
        return classified(scores, post_transform, labels)
    first, second = scores.split(1, 1)
    high = 0.5 if min(coefficients) >= 0 else 0
    return _second_if_positive(torch.maximum(second - first, first - high), labels), transformed(scores, post_transform)


@defines("Scaler")
def _scale(x: Tensor, offset: Any, scale: Any) -> Tensor:
    return ((x - constant(offset)) * constant(scale)).float()


@defines("Normalizer")
def _normalize(x: Tensor, norm: str = "MAX") -> Tensor:
    """MAX divides by the largest value, with its sign. A row of zeros stays as it is."""
    if norm == "MAX":
        return x.float() / (x.amax(-1, True).float() + torch.finfo(torch.float32).tiny)
    return F.normalize(x.float(), chosen({"L1": 1, "L2": 2}, norm, "norm"), -1)


@defines("ArrayFeatureExtractor")
def _extract(x: Any, indices: Any) -> Any:
    if isinstance(indices, Tensor) and x.ndim == 1 and not isinstance(x, Tensor):
        return Labelled(indices.reshape(1, -1), x)
    picked = OPERATORS["Gather"](x, indices.reshape(-1), -1)
    return picked if x.ndim > 1 else picked[None]


@defines("FeatureVectorizer")
def _join(*inputs: Any, inputdimensions: Any) -> Tensor:
    """Each input is cut to its stated width, or filled with zeros."""
    rows = [_rows(tensor(x)).flatten(1).float() for x in inputs]
    return torch.cat([F.pad(x, (0, width - x.shape[1])) for x, width in zip(rows, inputdimensions, strict=True)], 1)


OPERATORS["Binarizer"] = lambda x, threshold=0.0: (x > threshold).to(x.dtype)
OPERATORS["ZipMap"] = lambda x, classlabels_int64s=None, classlabels_strings=None: x
