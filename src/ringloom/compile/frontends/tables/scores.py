"""From a classifier's scores to its probabilities and its labels. Functions of tensors work along the last axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringloom.compile.frontends.tables.algebra import Features, computed, linear
from ringloom.compile.frontends.tables.features import Feature
from ringloom.compile.frontends.tables.reading import Data

# It is added to each weight before a division by their sum, so that weights that are all zero count as equal.
_LEAST_WEIGHT = 1e-30


def normalised(weights: Tensor) -> Tensor:
    """Weights of sum 1. A single weight is that of the second of two classes."""
    if weights.shape[-1] == 1:
        return torch.cat([1 - weights, weights], -1)
    weights = weights + _LEAST_WEIGHT
    return weights / weights.sum(-1, True)


def logistic(scores: Tensor) -> Tensor:
    """Each score stands for its class against the rest."""
    return normalised(scores.sigmoid())


def softmax(scores: Tensor) -> Tensor:
    """A single score is that of the second of two classes, against 0."""
    if scores.shape[-1] == 2:
        scores = scores[..., 1:] - scores[..., :1]
    return logistic(scores) if scores.shape[-1] == 1 else scores.softmax(-1)


def inversions(x: Tensor) -> Tensor:
    """[..., i, j]: 1 where element j comes after element i and is less."""
    later = torch.ones(x.shape[-1], x.shape[-1], dtype=torch.bool).triu(1)
    return ((x[..., None, :] < x[..., None]) & later).long()


def ranks(x: Tensor) -> Tensor:
    """The place of each element in rising order, as an integer. Of equal ones, the earlier comes first."""
    inverted = inversions(x)
    return inverted.sum(-1) - inverted.sum(-2) + torch.arange(x.shape[-1])


def runs(features: Features, length: int) -> list[Features]:
    return [features[start : start + length] for start in range(0, len(features), length)]


def joined(parts: Sequence[Features]) -> list[Feature]:
    return [feature for part in parts for feature in part]


def mean(parts: Sequence[Features], weights: Any = None) -> Features:
    """Item by item."""
    shares = np.ones(len(parts)) if weights is None else np.asarray(weights, np.float64)
    return linear(joined(parts), np.kron(shares / shares.sum(), np.eye(len(parts[0]))))


def flags(scores: Features, threshold: float = 0.0, classes: tuple[Any, Any] = (0, 1)) -> Data:
    """A label for each score: the second class where it is above the threshold."""
    return Data(joined([[threshold, score] for score in scores]), None, classes)


def side_by_side(parts: Sequence[Data]) -> Data:
    """The labels of several targets as one result. A class that a target lacks scores less than its others."""
    if len({part.classes for part in parts}) == 1:
        return Data(joined([part.features for part in parts]), None, parts[0].classes)
    classes = tuple(sorted({label for part in parts for label in part.classes}))
    features: list[Feature] = []
    for part in parts:
        is_own = np.array([[label == own for own in part.classes] for label in classes])
        lacks = 1.0 - is_own.sum(1)
        for run in runs(part.features, len(part.classes)):
            features += linear(run, is_own + lacks[:, None] / len(run), -lacks)
    return Data(features, None, classes)


def indicators(labels: Data) -> Features:
    """For each score, whether its class is the label."""
    count = len(labels.classes)

    def chosen(x: Tensor) -> Tensor:
        x = x.unflatten(1, (-1, count))
        if count == 2:
            return normalised((x[..., 1:] > x[..., :1]).double()).flatten(1)
        return (ranks(-x) == 0).flatten(1)

    return computed(chosen, labels.features)


def numbers(y: Data) -> Features:
    """The result of a step as numbers to compute with, also if it is labels."""
    if not y.classes:
        return y.features
    return linear(indicators(y), np.kron(np.eye(len(y.features) // len(y.classes)), y.classes))
