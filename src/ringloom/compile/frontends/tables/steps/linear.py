"""Linear models."""

from typing import Any

import torch

from ringloom.compile.frontends.tables.algebra import Features, computed, linear
from ringloom.compile.frontends.tables.reading import Data, labelled, reads


@reads("LinearModel", "predict")
@reads("LinearClassifierMixin", "decision_function")
def scores_of(step: Any, x: Data) -> Features:
    return linear(x.features, step.coef_, step.intercept_)


@reads("LinearClassifierMixin", "predict")
def _label(step: Any, x: Data) -> Data:
    return labelled(scores_of(step, x), step.classes_)


@reads("LogisticRegression", "predict_proba")
def _probabilities(step: Any, x: Data) -> Features:
    scores = scores_of(step, x)
    if len(scores) > 1:
        return computed(lambda y: y.softmax(1), scores)
    return computed(lambda y: torch.cat([1 - y, y], 1), computed(torch.sigmoid, scores))
