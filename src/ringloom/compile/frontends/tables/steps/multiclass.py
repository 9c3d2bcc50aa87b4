"""Wrappers that split a task among several estimators: by class, by pair of classes, by code, or by target."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_regressor

from ringloom.compile.frontends.tables.algebra import Features, affine, computed
from ringloom.compile.frontends.tables.machines import standings
from ringloom.compile.frontends.tables.reading import ANY, Data, labelled, read, reads
from ringloom.compile.frontends.tables.scores import flags, joined, normalised, numbers, side_by_side
from ringloom.compile.frontends.tables.steps.members import first_method, on, responses, votes_of
from ringloom.compile.frontends.tables.steps.neighbours import closeness
from ringloom.compile.frontends.tables.table import dense


def _positive(step: Any, x: Data, method: str = "") -> Features:
    """Each member's score for its second class. A member that saw one class only is a constant."""
    fitted = [each for each in step.estimators_ if type(each).__name__ != "_ConstantPredictor"]
    if not method:
        method = "predict" if is_regressor(fitted[0]) else first_method(fitted[0], "decision_function", "predict_proba")
    found = dict(zip(fitted, responses(on(fitted, x), method), strict=True))
    return [found[each][-1] if each in found else float(each.y_[0]) for each in step.estimators_]


def _threshold(step: Any) -> float:
    first = step.estimators_[0]
    return 0.0 if hasattr(first, "decision_function") and is_classifier(first) else 0.5


@reads("OneVsRestClassifier", "decision_function")
def _against_the_rest(step: Any, x: Data) -> Features:
    return _positive(step, x, "decision_function")


@reads("OneVsRestClassifier", "predict_proba")
def _shares(step: Any, x: Data) -> Features:
    own = _positive(step, x, "predict_proba")
    return own if step.multilabel_ else computed(normalised, own)


@reads("OneVsRestClassifier", "predict")
def _best(step: Any, x: Data) -> Data:
    scores = _positive(step, x)
    if step.multilabel_:
        return flags(scores, _threshold(step))
    return labelled([_threshold(step), *scores] if len(scores) == 1 else scores, step.classes_)


@reads("OneVsOneClassifier", "decision_function")
def _by_pairs(step: Any, x: Data) -> Features:
    wins = [own[0] for own in votes_of(on(step.estimators_, x))]
    scores = standings(wins, affine(_positive(step, x), -1), step.n_classes_)
    return scores[1:] if step.n_classes_ == 2 else scores


@reads("OneVsOneClassifier", "predict")
def _winner(step: Any, x: Data) -> Data:
    scores = _by_pairs(step, x)
    return labelled([_threshold(step), *scores] if len(scores) == 1 else scores, step.classes_)


@reads("OutputCodeClassifier", "predict")
def _nearest_code(step: Any, x: Data) -> Data:
    return labelled(closeness(Data(_positive(step, x), None), step.code_book_), step.classes_)


@reads("MultiOutputRegressor", "predict")
def _numbers_by_target(step: Any, x: Data) -> Features:
    return joined(responses(on(step.estimators_, x), "predict"))


@reads("MultiOutputClassifier", "predict")
def _labels_by_target(step: Any, x: Data) -> Data:
    return side_by_side([read(each, "predict", x) for each in step.estimators_])


@reads("ClassifierChain RegressorChain", ANY)
def _chain(step: Any, x: Data, method: str) -> Data | Features:
    """Each member also gets a number from each one before it. Of two probabilities, that is the second."""
    passed, results = getattr(step, "chain_method_", "predict"), {}
    for target, member in zip(step.order_, step.estimators_, strict=True):
        link = read(member, passed, x)
        results[target] = link if method == passed else read(member, method, x)
        sample = np.hstack([dense(x.sample), link.sample.reshape(len(link.sample), -1)[:, -1:]]).astype(np.float64)
        x = Data([*x.features, numbers(link)[-1]], sparse.csr_array(sample) if sparse.issparse(x.sample) else sample)
    ordered = [results[target] for target in sorted(results)]
    if not ordered[0].classes:
        return [y.features[-1] for y in ordered]
    labels = side_by_side(ordered)
    return Data(labels.features, None, tuple(map(float, labels.classes)))
