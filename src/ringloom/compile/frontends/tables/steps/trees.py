"""The trees and forests of scikit-learn, and its two kinds of gradient boosting."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble._iforest import _average_path_length
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from ringloom.client.columns import Floats, is_frame
from ringloom.compile.frontends.tables.algebra import Features, affine, as_float32, computed, linear, total
from ringloom.compile.frontends.tables.forests import Branch, Forest, Test, set_bits
from ringloom.compile.frontends.tables.reading import ANY, Data, labelled, read, reads
from ringloom.compile.frontends.tables.scores import numbers, runs, side_by_side, softmax
from ringloom.compile.frontends.tables.steps.composition import picked

_LEAST_PROBABILITY = float(np.finfo(np.float64).eps)


def forest_of(
    trees: Sequence[Any],
    values: Sequence[Floats],
    columns: Sequence[Sequence[int]] | None = None,
    scores: Sequence[Sequence[int]] | None = None,
) -> Forest:
    """From each estimator's `tree_`, and the values of its nodes as [nodes, scores]. It compares in float32.

    A tree may have its own `columns` among the forest's, and add to its own `scores`.
    """
    branches: dict[Any, Branch] = {}
    weights = {}
    scores = scores or [range(values[0].shape[1])] * len(trees)
    for number, (tree, own, places) in enumerate(zip(trees, values, scores, strict=True)):
        fields = (tree.feature, tree.threshold, tree.missing_go_to_left, tree.children_left, tree.children_right)
        for node, (column, threshold, if_missing, left, right) in enumerate(
            zip(*(x.tolist() for x in fields), strict=True)
        ):
            if left < 0:
                weights[number, node] = dict(zip(places, own[node].tolist(), strict=True))
            else:
                test = Test(int(columns[number][column]) if columns else column, "<=", (threshold,), bool(if_missing))
                branches[number, node] = (test, (number, left), (number, right))
    return Forest(branches, [(number, 0) for number in range(len(trees))], weights, max(map(max, scores)) + 1)


def _trees(step: Any) -> list[Any]:
    return [each.tree_ for each in getattr(step, "estimators_", [step])]


@reads("DecisionTreeClassifier ForestClassifier", "predict_proba")
@reads("ForestRegressor", "predict")
def _mean(step: Any, x: Data) -> Features:
    trees = _trees(step)
    values = [np.reshape(tree.value, (tree.node_count, -1)) / len(trees) for tree in trees]
    return forest_of(trees, values).of(as_float32(x.features))


@reads("BaseDecisionTree ForestClassifier", "predict")
def _prediction(step: Any, x: Data) -> Data | Features:
    means = _mean(step, x)
    if not hasattr(step, "classes_"):
        return means
    # Each target has as many scores as the one with the most classes.
    targets = step.classes_ if step.n_outputs_ > 1 else [step.classes_]
    parts = zip(runs(means, len(means) // len(targets)), targets, strict=True)
    return side_by_side([labelled(scores[: len(classes)], classes) for scores, classes in parts])


@reads("RandomTreesEmbedding")
def _leaves(step: Any, x: Data) -> Features:
    trees, leaves = _trees(step), step.one_hot_encoder_.categories_
    values = [np.eye(tree.node_count)[:, own] for tree, own in zip(trees, leaves, strict=True)]
    scores = [range(*pair) for pair in pairwise(accumulate(map(len, leaves), initial=0))]
    return forest_of(trees, values, scores=scores).of(as_float32(x.features))


def _isolation(step: Any, x: Data) -> Features:
    """The mean length of a row's paths, as a share of what a search among the fitted rows would take."""
    usual = len(step.estimators_) * _average_path_length([step.max_samples_])[0]
    lengths = zip(step._decision_path_lengths, step._average_path_length_per_tree, strict=True)
    values = [(depths + rest - 1)[:, None] / usual for depths, rest in lengths]
    columns = step.estimators_features_ if step._max_features < step.n_features_in_ else None
    return forest_of(_trees(step), values, columns).of(as_float32(x.features))


@reads("IsolationForest", "score_samples")
def _normality(step: Any, x: Data) -> Features:
    return computed(lambda y: -(-math.log(2) * y).exp(), _isolation(step, x))


@reads("IsolationForest", "decision_function")
def _margin(step: Any, x: Data) -> Features:
    return affine(_normality(step, x), 1, -step.offset_)


@reads("IsolationForest", "predict")
def _is_normal(step: Any, x: Data) -> Data:
    return labelled(affine(_isolation(step, x), 1, math.log2(-step.offset_)), [-1, 1])


@reads("BaseGradientBoosting", ANY)
def _boosted(step: Any, x: Data, method: str) -> Data | Features:
    trees, size = [each.tree_ for each in step.estimators_.flat], step.estimators_.shape[1]
    values = [step.learning_rate * tree.value[:, 0] for tree in trees]
    features = as_float32(x.features)
    sums = forest_of(trees, values, scores=[[at % size] for at in range(len(trees))]).of(features)
    return _result(step, total(sums, _initial(step, features, x.sample, method)), method)


@reads("BaseHistGradientBoosting", ANY)
def _binned(step: Any, x: Data, method: str) -> Data | Features:
    """It compares in float64."""
    branches: dict[Any, Branch] = {}
    weights = {}
    trees = [(score, tree) for trees in step._predictors for score, tree in enumerate(trees)]
    for number, (score, tree) in enumerate(trees):
        for at, node in enumerate(tree.nodes):
            if node["is_leaf"]:
                weights[number, at] = {score: float(node["value"])}
                continue
            test = Test(int(node["feature_idx"]), "<=", (node["num_threshold"],), bool(node["missing_go_to_left"]))
            if node["is_categorical"]:
                test = test._replace(mode="in", values=set_bits(tree.raw_left_cat_bitsets[node["bitset_idx"]]))
            branches[number, at] = (test, (number, int(node["left"])), (number, int(node["right"])))
    forest = Forest(branches, [(number, 0) for number in range(len(trees))], weights, step.n_trees_per_iteration_)
    return _result(step, affine(forest.of(_encoded(step, x)), 1, np.ravel(step._baseline_prediction)), method)


def _encoded(step: Any, x: Data) -> Features:
    """The codes of its categorical columns, and after them the other columns."""
    if step._preprocessor is None:
        return x.features
    names = getattr(step, "feature_names_in_", None) if is_frame(x.sample) else None
    places = np.arange(len(x.features)) if names is None else x.sample.columns.get_indexer(names)
    encoder = step._preprocessor.named_transformers_["encoder"]
    codes = read(encoder, "transform", picked(x, places[step.is_categorical_]))
    return [*codes.features, *(x.features[at] for at in places[~step.is_categorical_])]


def _logits_per_score(step: Any) -> float:
    return 2 if step.loss == "exponential" else 1


def _result(step: Any, scores: Features, method: str) -> Data | Features:
    if method == "predict_proba":
        return computed(softmax, affine(scores, _logits_per_score(step)))
    if method == "predict" and hasattr(step, "classes_"):
        return labelled(scores, step.classes_)
    return computed(torch.exp, scores) if type(step._loss.link).__name__ == "LogLink" else scores


def _initial(step: Any, features: Features, sample: Any, method: str) -> Features:
    """The scores of its `init`, which gets an array of float32."""
    x = Data(features, step.estimators_[0, 0]._validate_X_predict(sample, check_input=True))
    if step.init_ == "zero" or isinstance(step.init_, DummyClassifier | DummyRegressor):
        return [*step._raw_predict_init(x.sample)[0].tolist()]
    if not hasattr(step, "classes_"):
        return numbers(read(step.init_, "predict", x))
    if type(step.init_) is LogisticRegression and method != "decision_function":
        # This spares the way through its probabilities. That they are clipped shows in the scores alone.
        logits = read(step.init_, "decision_function", x).features
    else:
        logits = computed(_logits, read(step.init_, "predict_proba", x).features)
    size = len(logits)
    return linear(logits, np.eye(size) - 1 / size) if size > 1 else affine(logits, 1 / _logits_per_score(step))


def _logits(probabilities: Tensor) -> Tensor:
    logarithms = probabilities.clamp_min(_LEAST_PROBABILITY).log()
    return logarithms.diff() if logarithms.shape[1] == 2 else logarithms
