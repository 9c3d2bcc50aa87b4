"""Multi-layer perceptrons."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ringloom.compile.frontends.tables.algebra import Features, computed, linear
from ringloom.compile.frontends.tables.reading import Data, reads
from ringloom.compile.frontends.tables.scores import softmax
from ringloom.compile.frontends.tables.steps.linear import label_of

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "logistic": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "exp": torch.exp,
    "softmax": softmax,
}


def _scores(step: Any, x: Data) -> Features:
    """What the last layer gives before its activation."""
    y = x.features
    for depth, (weights, offsets) in enumerate(zip(step.coefs_, step.intercepts_, strict=True)):
        y = linear(computed(_ACTIVATIONS[step.activation], y) if depth else y, weights.T, offsets)
    return y


@reads("MLPRegressor", "predict")
@reads("MLPClassifier", "predict_proba")
def _outputs(step: Any, x: Data) -> Features:
    is_binary = step.out_activation_ == "logistic" and step.n_outputs_ == 1
    return computed(softmax if is_binary else _ACTIVATIONS[step.out_activation_], _scores(step, x))


@reads("MLPClassifier", "predict")
def _label(step: Any, x: Data) -> Data:
    return label_of(step, _scores(step, x))
