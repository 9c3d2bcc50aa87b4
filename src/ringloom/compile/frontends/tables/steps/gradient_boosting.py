"""The two kinds of gradient boosting in scikit-learn."""

from typing import Any

import numpy as np
import torch
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from ringloom.client.columns import is_frame
from ringloom.compile.frontends.tables.algebra import Features, affine, as_float32, computed, linear, total
from ringloom.compile.frontends.tables.forests import Branch, Forest, Test, set_bits
from ringloom.compile.frontends.tables.reading import ANY, Data, labelled, read, reads
from ringloom.compile.frontends.tables.scores import numbers, softmax
from ringloom.compile.frontends.tables.steps.composition import picked
from ringloom.compile.frontends.tables.steps.trees import forest_of

_LEAST_PROBABILITY = float(np.finfo(np.float64).eps)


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
