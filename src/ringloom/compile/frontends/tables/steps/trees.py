"""The trees and forests of scikit-learn."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ringloom.client.columns import Floats
from ringloom.compile.frontends.tables.algebra import Features, as_float32
from ringloom.compile.frontends.tables.forests import Branch, Forest, Test
from ringloom.compile.frontends.tables.reading import Data, labelled, reads


def forest_of(trees: Sequence[Any], values: Sequence[Floats]) -> Forest:
    """From each estimator's `tree_`, and the scores of its nodes as [nodes, scores]. It compares in float32."""
    branches: dict[Any, Branch] = {}
    weights = {}
    for number, (tree, own) in enumerate(zip(trees, values, strict=True)):
        fields = (tree.feature, tree.threshold, tree.missing_go_to_left, tree.children_left, tree.children_right)
        for node, (column, threshold, if_missing, left, right) in enumerate(
            zip(*(x.tolist() for x in fields), strict=True)
        ):
            if left < 0:
                weights[number, node] = dict(enumerate(own[node].tolist()))
            else:
                branches[number, node] = (
                    Test(column, "<=", (threshold,), bool(if_missing)),
                    (number, left),
                    (number, right),
                )
    return Forest(branches, [(number, 0) for number in range(len(trees))], weights, values[0].shape[1])


@reads("DecisionTreeClassifier ForestClassifier", "predict_proba")
@reads("ForestRegressor", "predict")
def _mean(step: Any, x: Data) -> Features:
    trees = [each.tree_ for each in getattr(step, "estimators_", [step])]
    values = [np.reshape(tree.value, (tree.node_count, -1)) / len(trees) for tree in trees]
    return forest_of(trees, values).of(as_float32(x.features))


@reads("BaseDecisionTree ForestClassifier", "predict")
def _prediction(step: Any, x: Data) -> Data | Features:
    return labelled(_mean(step, x), step.classes_) if hasattr(step, "classes_") else _mean(step, x)
