"""Ensembles of any estimators: bagging, AdaBoost, voting and stacking."""

from typing import Any

import numpy as np
from torch import Tensor

from ringloom.client.columns import Floats
from ringloom.compile.frontends.tables.algebra import Features, above, affine, computed, constant, linear
from ringloom.compile.frontends.tables.reading import ANY, Data, labelled, read, reads
from ringloom.compile.frontends.tables.scores import inversions, joined, mean, softmax
from ringloom.compile.frontends.tables.steps.composition import picked
from ringloom.compile.frontends.tables.steps.members import (
    Members,
    are_trees,
    leaf_sum,
    node_values,
    on,
    responses,
    votes_of,
)
from ringloom.support.errors import CaptureError


def _as_array(x: Data) -> Data:
    return Data(x.features, x.sample.tocsr() if hasattr(x.sample, "tocsr") else np.asarray(x.sample))


def _bagged(step: Any, x: Data) -> Members:
    return [
        (each, picked(_as_array(x), own)) for each, own in zip(step.estimators_, step.estimators_features_, strict=True)
    ]


@reads("BaggingRegressor", "predict")
def _bagged_mean(step: Any, x: Data) -> Features:
    return mean(responses(_bagged(step, x), "predict"))


@reads("BaggingClassifier", "decision_function")
def _bagged_decisions(step: Any, x: Data) -> Features:
    return mean(responses(_bagged(step, x), "decision_function"))


def _by_class(estimators: Any, parts: list[Features], classes: Any) -> list[Features]:
    """With a 0 for each class that a member has not seen."""
    found = [dict(zip(each.classes_.tolist(), part, strict=True)) for each, part in zip(estimators, parts, strict=True)]
    return [[own.get(label, 0.0) for label in classes] for own in found]


@reads("BaggingClassifier", "predict_proba", predicts=True)
def _bagged_shares(step: Any, x: Data) -> Features:
    members = _bagged(step, x)
    parts = responses(members, "predict_proba") if hasattr(step.estimator_, "predict_proba") else votes_of(members)
    return mean(_by_class(step.estimators_, parts, range(step.n_classes_)))


def _boosted(step: Any, x: Data) -> tuple[Members, Floats]:
    """Boosting may stop early, and the weights of the members that it did not fit are 0."""
    return on(step.estimators_, _as_array(x)), step.estimator_weights_[: len(step.estimators_)]


@reads("AdaBoostClassifier", "decision_function", predicts=True)
def _boosted_decisions(step: Any, x: Data) -> Features:
    """A member adds its weight to the class that it predicts, and takes as much from the others together."""
    (members, weights), count = _boosted(step, x), step.n_classes_
    shares = mean(_by_class(step.estimators_, votes_of(members), step.classes_.tolist()), weights)
    return linear(shares, [-2, 2]) if count == 2 else affine(shares, count / (count - 1), -1 / (count - 1))


@reads("AdaBoostClassifier", "predict_proba")
def _boosted_probabilities(step: Any, x: Data) -> Features:
    return computed(softmax, affine(_boosted_decisions(step, x), 1 / (step.n_classes_ - 1)))


@reads("AdaBoostRegressor", "predict")
def _weighted_median(step: Any, x: Data) -> Features:
    """The least prediction that, with those below it, has half the weight."""
    members, weights = _boosted(step, x)
    shares = weights / weights.sum()
    if are_trees(members):
        return _median_of_leaves(members, shares)
    own = constant(shares)

    def median(y: Tensor) -> Tensor:
        inverted = inversions(y).double()
        up_to = own.cumsum(0) + (inverted * own).sum(2) - (inverted * own[:, None]).sum(1)
        return (((up_to >= 0.5).double() - (up_to - own >= 0.5).double()) * y).sum(1, True)

    return computed(median, joined(responses(members, "predict")))


def _median_of_leaves(members: Members, shares: Floats) -> Features:
    """It is one of the leaves' values, and passes each of those that more than half the weight lies above."""
    values = node_values(members)
    levels = np.unique(
        np.concatenate([y[tree.tree_.children_left < 0] for (tree, _), y in zip(members, values, strict=True)])
    )
    higher = leaf_sum(members, [share * (y > levels) for share, y in zip(shares, values, strict=True)])
    return linear(above(higher, 0.5), np.diff(levels, append=levels[-1]), levels[0])


@reads("VotingRegressor", "predict")
def _mean_prediction(step: Any, x: Data) -> Features:
    return mean(responses(on(step.estimators_, x), "predict"), step._weights_not_none)


@reads("VotingClassifier", "predict_proba", predicts=True)
def _shares_of_votes(step: Any, x: Data) -> Features:
    members = on(step.estimators_, x)
    return mean(
        responses(members, "predict_proba") if step.voting == "soft" else votes_of(members), step._weights_not_none
    )


@reads("_BaseVoting")
def _each_vote(step: Any, x: Data) -> Features:
    is_soft = getattr(step, "voting", None) == "soft"
    if is_soft and not step.flatten_transform:
        raise CaptureError("its result has the rows on its second axis. Set flatten_transform=True")
    return joined(responses(on(step.estimators_, x), "predict_proba" if is_soft else "predict"))


@reads("_BaseStacking")
def _stacked(step: Any, x: Data) -> Features:
    """Of two probabilities it keeps the second."""
    methods = step.stack_method_
    found: dict[int, Features] = {}
    for method in dict.fromkeys(methods):
        places = [at for at, own in enumerate(methods) if own == method]
        start = int(method == "predict_proba" and len(step.classes_) == 2)
        parts = responses(on([step.estimators_[at] for at in places], x), method)
        found |= {at: part[start:] for at, part in zip(places, parts, strict=True)}
    return [*joined([found[at] for at in sorted(found)]), *(x.features if step.passthrough else ())]


@reads("_BaseStacking", ANY)
def _final(step: Any, x: Data, method: str) -> Data:
    """The members of a classifier know its classes by their positions."""
    if isinstance(getattr(step, "_label_encoder", None), list):
        raise CaptureError("it has several targets. Fit one for each, or wrap it in a MultiOutputClassifier")
    y = read(step.final_estimator_, method, Data(_stacked(step, x), step.transform(x.sample)))
    return labelled(y.features, step.classes_[list(y.classes)]) if y.classes else y
