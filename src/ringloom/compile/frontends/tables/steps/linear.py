"""Linear models, those that put a link function behind one, and perceptrons, which stack those."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ringloom.compile.frontends.tables.algebra import Features, computed, linear
from ringloom.compile.frontends.tables.reading import Data, labelled, reads
from ringloom.compile.frontends.tables.scores import flags, logistic, normalised, softmax
from ringloom.compile.frontends.tables.steps.projections import projected

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "logistic": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "exp": torch.exp,
    "softmax": softmax,
}


@reads("LinearModel BaseSGDRegressor", "predict")
@reads("LinearClassifierMixin", "decision_function")
def _scores_of(step: Any, x: Data) -> Features:
    return linear(x.features, step.coef_, step.intercept_)


def _label_of(step: Any, scores: Features) -> Data:
    """A classifier that was fitted on several labels for each row has a score for each."""
    is_multilabel = getattr(getattr(step, "_label_binarizer", None), "y_type_", "").startswith("multilabel")
    return flags(scores) if is_multilabel else labelled(scores, step.classes_)


@reads("LinearClassifierMixin", "predict")
def _label(step: Any, x: Data) -> Data:
    return _label_of(step, _scores_of(step, x))


@reads("LogisticRegression LinearDiscriminantAnalysis", "predict_proba")
def _probabilities(step: Any, x: Data) -> Features:
    # Before scikit-learn 1.8, a logistic regression could fit each class against the rest.
    is_each = getattr(step, "multi_class", None) == "ovr" or step.solver == "liblinear"
    return computed(logistic if is_each else softmax, _scores_of(step, x))


@reads("SGDClassifier", "predict_proba")
def _probabilities_by_loss(step: Any, x: Data) -> Features:
    if step.loss == "log_loss":
        return computed(logistic, _scores_of(step, x))
    return computed(lambda y: normalised((y.clamp(-1, 1) + 1) / 2), _scores_of(step, x))


@reads("_GeneralizedLinearRegressor", "predict")
def _generalised(step: Any, x: Data) -> Features:
    scores = _scores_of(step, x)
    return computed(torch.exp, scores) if type(step._base_loss.link).__name__ == "LogLink" else scores


@reads("LinearDiscriminantAnalysis")
def _discriminants(step: Any, x: Data) -> Features:
    return projected(x, step.scalings_.T[: step._max_components], step.xbar_ if step.solver == "svd" else None)


@reads("_PLS", "predict")
def _partial_least_squares(step: Any, x: Data) -> Features:
    return projected(x, step.coef_, step._x_mean, step.intercept_)


@reads("_PLS PLSSVD")
def _latent_scores(step: Any, x: Data) -> Features:
    return projected(x, getattr(step, "x_rotations_", step.x_weights_).T / step._x_std, step._x_mean)


@reads("SGDOneClassSVM", "decision_function")
def _normality(step: Any, x: Data) -> Features:
    return linear(x.features, step.coef_, -step.offset_)


@reads("SGDOneClassSVM", "predict")
def _is_normal(step: Any, x: Data) -> Data:
    return labelled([*_normality(step, x), 0.0], [1, -1])


def _last_layer(step: Any, x: Data) -> Features:
    """What the last layer gives before its activation."""
    y = x.features
    for depth, (weights, offsets) in enumerate(zip(step.coefs_, step.intercepts_, strict=True)):
        y = linear(computed(_ACTIVATIONS[step.activation], y) if depth else y, weights.T, offsets)
    return y


@reads("MLPRegressor", "predict")
@reads("MLPClassifier", "predict_proba")
def _outputs(step: Any, x: Data) -> Features:
    is_binary = step.out_activation_ == "logistic" and step.n_outputs_ == 1
    return computed(softmax if is_binary else _ACTIVATIONS[step.out_activation_], _last_layer(step, x))


@reads("MLPClassifier", "predict")
def _perceptron_label(step: Any, x: Data) -> Data:
    return _label_of(step, _last_layer(step, x))
