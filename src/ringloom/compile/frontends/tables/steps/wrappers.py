"""Wrappers that change what one estimator gives: its target's scale, its threshold, or its probabilities."""

from typing import Any

import numpy as np
import torch

from ringloom.compile.frontends.tables.algebra import Features, affine, computed
from ringloom.compile.frontends.tables.reading import ANY, Data, labelled, read, reads
from ringloom.compile.frontends.tables.scores import joined, mean, normalised, runs, softmax
from ringloom.compile.frontends.tables.steps.curves import isotonic
from ringloom.compile.frontends.tables.steps.members import first_method, on, responses
from ringloom.support.errors import CaptureError

# What temperature scaling adds to a probability before it takes the logarithm.
_LEAST_PROBABILITY = 1e-12


@reads("RANSACRegressor SelfTrainingClassifier BaseThresholdClassifier", ANY)
@reads("BaseSearchCV FrozenEstimator GaussianProcessClassifier", ANY)
def _inner(step: Any, x: Data, method: str) -> Data:
    """A FrozenEstimator shows the attributes of its estimator too, so only a wrapper's own count."""
    names = ("best_estimator_", "base_estimator_", "estimator_", "estimator")
    return read(next(vars(step)[name] for name in names if name in vars(step)), method, x)


@reads("DummyClassifier DummyRegressor", ANY)
def _dummy(step: Any, x: Data, method: str) -> Data | Features:
    if step.strategy in ("stratified", "uniform"):
        raise CaptureError("it answers at random, whatever the row. Draw such answers without encryption")
    first = getattr(step, method)(x.sample)[0]
    if method == "predict" and hasattr(step, "classes_"):
        return labelled([float(label == first) for label in step.classes_], step.classes_)
    return [*np.ravel(first).astype(np.float64).tolist()]


@reads("TransformedTargetRegressor", "predict")
def _transformed_back(step: Any, x: Data) -> Data:
    y = read(step.regressor_, "predict", x)
    return read(step.transformer_, "inverse_transform", Data(y.features, y.sample.reshape(len(y.sample), -1)))


@reads("FixedThresholdClassifier", "predict")
def _fixed(step: Any, x: Data) -> Data:
    return _by_threshold(step, x, step.threshold, step.pos_label)


@reads("TunedThresholdClassifierCV", "predict")
def _tuned(step: Any, x: Data) -> Data:
    return _by_threshold(step, x, step.best_threshold_, step._curve_scorer._get_pos_label())


def _by_threshold(step: Any, x: Data, threshold: Any, positive: Any) -> Data:
    """The positive class comes first, so that it wins where the score equals the threshold."""
    method = step.response_method
    method = first_method(step, "predict_proba", "decision_function") if method == "auto" else method
    scores, at = _inner(step, x, method).features, 1 if positive is None else step.classes_.tolist().index(positive)
    score = scores[at] if method == "predict_proba" else affine(scores, 2 * at - 1)[0]
    if threshold == "auto":
        threshold = 0.5 if method == "predict_proba" else 0.0
    return labelled([score, float(threshold)], step.classes_[[at, 1 - at]])


@reads("CalibratedClassifierCV", "predict_proba", predicts=True)
def _calibrated(step: Any, x: Data) -> Features:
    """The mean over the folds. Each has an estimator, and a calibrator for each class or for all."""
    folds, count = step.calibrated_classifiers_, len(step.classes_)
    method = first_method(folds[0].estimator, "decision_function", "predict_proba")
    scores = responses(on([fold.estimator for fold in folds], x), method)
    link = softmax if step.method == "temperature" else normalised
    if step.method == "temperature":
        weights = _tempered(step, joined(scores), method)
    else:
        weights = _each_calibrated(step, [own[-1:] if count == 2 else own for own in scores])
    return mean(runs(computed(lambda y: link(y.unflatten(1, (len(folds), -1))).flatten(1), weights), count))


def _tempered(step: Any, scores: Features, method: str) -> Features:
    """The logits of all folds. A single decision d stands for the logits −d and d."""
    factors = np.array([float(fold.calibrators[0].beta_) for fold in step.calibrated_classifiers_])
    if method == "predict_proba":
        scores = computed(lambda y: torch.log(y + _LEAST_PROBABILITY), scores)
    width = len(scores) // len(factors)
    return affine(scores, np.repeat(factors, width) * (2 if width == 1 else 1))


def _each_calibrated(step: Any, scores: list[Features]) -> Features:
    """With more than two classes, one that a fold has not seen gets 0."""
    folds = step.calibrated_classifiers_
    calibrators = [each for fold in folds for each in fold.calibrators]
    if step.method == "sigmoid":
        slopes, offsets = np.transpose([(each.a_, each.b_) for each in calibrators])
        values: Features = computed(torch.sigmoid, affine(joined(scores), -slopes, -offsets))
    else:
        values = isotonic(calibrators, Data(joined(scores), None))
    if len(step.classes_) == 2:
        return values
    rest = iter(values)
    return [next(rest) if label in fold.estimator.classes_ else 0.0 for fold in folds for label in step.classes_]
