"""CatBoost, from the JSON that it saves. It compares in float32, and its trees share one list of splits."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import logit
from sklearn.exceptions import NotFittedError

from ringloom.compile.frontends.tables.algebra import Features, affine, computed
from ringloom.compile.frontends.tables.forests import Branch, Forest, Test
from ringloom.compile.frontends.tables.reading import Data, labelled, reads
from ringloom.compile.frontends.tables.scores import flags, softmax
from ringloom.compile.frontends.tables.steps.boosters.catboost_splits import Json, Splits
from ringloom.compile.frontends.tables.steps.boosters.inputs import ByName, known_names, require_order
from ringloom.support.errors import CaptureError

_BY_TARGET = ("MultiLogloss", "MultiCrossEntropy")


class CatBoostModel(ByName):
    def feature_names(self) -> Sequence[str] | None:
        if not self.model.is_fitted():
            raise NotFittedError
        names: list[str] = self.model.feature_names_
        return None if names == list(map(str, range(len(names)))) else names


@reads("CatBoost", "predict")
def _scores(step: Any, x: Data) -> Features:
    require_order(step.feature_names_, x.sample)
    if step.get_text_feature_indices() or step.get_embedding_feature_indices():
        raise CaptureError("text_features and embedding_features are not supported. Fit it without them")
    names = {at: known_names(x.features[at]) for at in step.get_cat_feature_indices()}
    dump = _dump(step, names, len(x.features))
    scale, bias = dump["scale_and_bias"]
    if dump["model_info"].get("class_params", {}).get("classes_count", 0) > max(len(bias), 2):
        raise CaptureError("its classes_count includes classes that it has not seen. Fit it without that option")
    forest = _forest(dump, len(bias))
    outcomes = Splits(dump, x.features, _hashes(dump, names)).outcomes([test.column for test in forest.tests])
    return affine(forest.of_outcomes(outcomes), scale, bias)


@reads("CatBoostRegressor", "predict")
def _regression(step: Any, x: Data) -> Features:
    scores, kind = _scores(step, x), step._get_default_prediction_type()
    if kind == "RMSEWithUncertainty":
        return [scores[0], *computed(torch.exp, affine(scores[1:], 2))]
    return computed(torch.exp, scores) if kind == "Exponent" else scores


@reads("CatBoostClassifier", "predict")
def _labels(step: Any, x: Data) -> Data:
    scores = _scores(step, x)
    if _loss(step) in _BY_TARGET:
        return flags(scores)
    if len(scores) > 1:
        return labelled(scores, step.classes_)
    return flags(scores, float(logit(step.get_probability_threshold())), tuple(step.classes_.tolist()) or (0, 1))


@reads("CatBoostClassifier", "predict_proba")
def _probabilities(step: Any, x: Data) -> Features:
    is_each = _loss(step) in (*_BY_TARGET, "MultiClassOneVsAll")
    return computed(torch.sigmoid if is_each else softmax, _scores(step, x))


def _loss(step: Any) -> str:
    return str(step.get_all_params().get("loss_function")).partition(":")[0]


def _spelt(name: Any) -> str:
    return name if isinstance(name, str) else str(int(name))


def _dump(step: Any, names: Mapping[int, Sequence[Any]], width: int) -> Json:
    """CatBoost saves only to files. Given a table of the names, it adds their hashes."""
    import catboost

    table = pd.DataFrame(np.zeros((max(map(len, names.values()), default=1), width)))
    for at, own in names.items():
        table[at] = np.resize(np.array(list(map(_spelt, own)), object), len(table))
    pool = catboost.Pool(table, cat_features=list(names), feature_names=step.feature_names_) if names else None
    with tempfile.TemporaryDirectory() as folder:
        step.save_model(str(path := Path(folder, "model.json")), format="json", pool=pool)
        dump: Json = json.loads(path.read_bytes())
    return dump


def _hashes(dump: Json, names: Mapping[int, Sequence[Any]]) -> dict[int, dict[Any, int]]:
    """For each column, the hash of each name as a signed number of 32 bits."""
    listed = dump["features_info"].get("cat_features_hash", ())
    known = {each["value"]: (each["hash"] + 2**31) % 2**32 - 2**31 for each in listed}
    return {at: {name: known[_spelt(name)] for name in own} for at, own in names.items()}


def _forest(dump: Json, size: int) -> Forest:
    """The column of each test is the number of a split. Bit d of a symmetric tree's leaf is the outcome of split d."""
    branches: dict[Any, Branch] = {}
    weights = {}

    def test(split: Json) -> Test:
        return Test(split["split_index"], ">", (0.5,), False)

    symmetric, others = dump.get("oblivious_trees", ()), dump.get("trees", ())
    for number, tree in enumerate(symmetric):
        tests = list(map(test, tree["splits"] or ()))
        # Node n has the children 2n and 2n + 1, so the last split comes first.
        for node in range(1, 2 ** len(tests)):
            branches[number, node] = (tests[-node.bit_length()], (number, 2 * node + 1), (number, 2 * node))
        for leaf, values in enumerate(np.reshape(tree["leaf_values"], (-1, size)).tolist(), 2 ** len(tests)):
            weights[number, leaf] = dict(enumerate(values))
    waiting = [(number, 1, tree) for number, tree in enumerate(others)]
    for number, node, own in waiting:
        if "split" in own:
            branches[number, node] = (test(own["split"]), (number, 2 * node + 1), (number, 2 * node))
            waiting += [(number, 2 * node + 1, own["right"]), (number, 2 * node, own["left"])]
        else:
            weights[number, node] = dict(enumerate(np.ravel(own["value"]).tolist()))
    return Forest(branches, [(number, 1) for number in range(len(symmetric or others))], weights, size)
