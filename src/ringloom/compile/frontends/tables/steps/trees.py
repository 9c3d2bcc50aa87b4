"""The trees and forests of scikit-learn."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from sklearn.ensemble._iforest import _average_path_length

from ringloom.client.columns import Floats
from ringloom.compile.frontends.tables.algebra import Features, affine, as_float32, computed
from ringloom.compile.frontends.tables.forests import Branch, Forest, Test
from ringloom.compile.frontends.tables.reading import Data, labelled, reads
from ringloom.compile.frontends.tables.scores import runs, side_by_side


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
