"""XGBoost. It compares in float32, and takes what a sparse matrix leaves out as missing."""

import json
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.special import logit
from torch import Tensor

from ringloom.client.columns import Floats
from ringloom.compile.frontends.tables.algebra import Features, affine, as_float32, computed, filled, linear
from ringloom.compile.frontends.tables.features import Feature
from ringloom.compile.frontends.tables.forests import Branch, Forest, Test
from ringloom.compile.frontends.tables.reading import Data, labelled, reads
from ringloom.compile.frontends.tables.scores import flags, normalised, softmax
from ringloom.compile.frontends.tables.steps.boosters.inputs import (
    ByName,
    blanked,
    category_places,
    known_names,
    positions,
    refuse_others,
    require_order,
    whole_codes,
    with_categories,
)
from ringloom.support.errors import CaptureError

Json = dict[str, Any]


class _Objective(NamedTuple):
    """`link` makes predictions of margins, and `margin` makes one of the stored base score."""

    link: Callable[[Tensor], Tensor] | None = None
    margin: Callable[[Floats], Floats] = np.asarray

    def of(self, margins: Features) -> Features:
        return computed(self.link, margins) if self.link else margins


_OBJECTIVES = {
    **dict.fromkeys(["reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror"], _Objective()),
    **dict.fromkeys(["reg:absoluteerror", "reg:quantileerror", "rank:pairwise", "rank:ndcg", "rank:map"], _Objective()),
    **dict.fromkeys(["binary:logitraw", "binary:hinge", "multi:softmax"], _Objective()),
    **dict.fromkeys(["reg:logistic", "binary:logistic"], _Objective(torch.sigmoid, logit)),
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie"], _Objective(torch.exp, np.log)),
    **dict.fromkeys(["survival:cox", "survival:aft"], _Objective(torch.exp, np.log)),
    "multi:softprob": _Objective(softmax),
}


class XGBoostModel(ByName):
    """One of its estimators, or a `Booster`, which then takes a table in place of a `DMatrix`."""

    @cached_property
    def _stored(self) -> dict[int, list[Any]]:
        return _stored_categories(_learner(self.model))

    def feature_names(self) -> Sequence[str] | None:
        return _booster(self.model).feature_names or None

    def typed(self, frame: Any) -> Any:
        categories = {at: _categories(frame.iloc[:, at], own) for at, own in self._stored.items()}
        for at, own in categories.items():
            if not frame.iloc[:, at].dropna().isin(own).all():
                raise CaptureError(
                    f"column {frame.columns[at]!r} has a category that it was not fitted on. Leave such rows out"
                )
        return with_categories(frame, categories)

    def call(self, method: str, table: Any) -> Any:
        if hasattr(self.model, "fit"):
            return super().call(method, table)
        import xgboost

        return self.model.predict(xgboost.DMatrix(table, enable_categorical=True), validate_features=False)

    def read_booster(self, x: Data) -> Data | Features:
        learner = _learner(self.model)
        return _prediction(learner, _margins(learner, x, math.nan, None))


@reads("XGBModel", "predict")
def _regression(step: Any, x: Data) -> Data | Features:
    return _prediction(*_of_estimator(step, x))


@reads("XGBClassifier", "predict")
def _labels(step: Any, x: Data) -> Data:
    """The class with the greatest margin; or for each target, whether its prediction is above a half."""
    learner, margins = _of_estimator(step, x)
    name = learner["objective"]["name"]
    if name.startswith("multi:") and (step.n_classes_ != 2 or name == "multi:softmax"):
        return labelled(margins, range(len(margins)))
    if name.startswith("multi:"):
        return labelled([*margins[::-1], *margins], [0.0, 1.0])
    at_half = 0.0 if name == "binary:hinge" else _OBJECTIVES[name].margin(np.array(0.5))
    return flags(margins, float(at_half), (0, 1) if len(margins) == 1 else (0.0, 1.0))


@reads("XGBClassifier", "predict_proba")
def _probabilities(step: Any, x: Data) -> Features:
    learner, margins = _of_estimator(step, x)
    name = learner["objective"]["name"]
    if name == "binary:hinge":
        raise CaptureError("binary:hinge gives labels and no probabilities. Build its predict")
    predictions = computed(softmax, margins) if name == "multi:softmax" else _OBJECTIVES[name].of(margins)
    return predictions if len(predictions) > 1 else computed(normalised, predictions)


def _booster(model: Any) -> Any:
    return model.get_booster() if hasattr(model, "fit") else model


def _learner(model: Any) -> Json:
    learner: Json = json.loads(_booster(model).save_raw("json"))["learner"]
    if (name := learner["objective"]["name"]) not in _OBJECTIVES:
        raise CaptureError(f"its objective {name} is not supported. Fit it with one of {', '.join(_OBJECTIVES)}")
    return learner


def _of_estimator(step: Any, x: Data) -> tuple[Json, Features]:
    """Unlike a `Booster`, an estimator stops at the best iteration."""
    learner = _learner(step)
    require_order(learner["feature_names"], x.sample)
    best = learner["attributes"].get("best_iteration")
    marker = math.nan if step.missing is None else float(step.missing)
    return learner, _margins(learner, x, marker, None if best is None else int(best) + 1)


def _prediction(learner: Json, margins: Features) -> Data | Features:
    name = learner["objective"]["name"]
    if name == "multi:softmax":
        return labelled(margins, np.arange(len(margins), dtype=float))
    return flags(margins, classes=(0.0, 1.0)) if name == "binary:hinge" else _OBJECTIVES[name].of(margins)


def _margins(learner: Json, x: Data, marker: float, rounds: int | None) -> Features:
    settings, booster = learner["learner_model_param"], learner["gradient_booster"]
    size = max(int(settings["num_class"]), int(settings["num_target"]))
    base = _OBJECTIVES[learner["objective"]["name"]].margin(np.array(json.loads(settings["base_score"]), np.float64))
    features = _coded(learner, x)
    if booster["name"] == "gblinear":
        *weights, offsets = np.reshape(booster["model"]["weights"], (-1, size))
        # The marker gets a flag, which keeps it out of the range of the numbers. All scores share one base.
        features = filled(_rounded(blanked(features, marker), marker), [0.0] * len(features))
        return linear(features, np.transpose(weights), offsets + base.flat[0])
    if sparse.issparse(x.sample):
        features = blanked(features, 0.0)
    forest = _forest(booster, rounds, size)
    rounded = _rounded(features, marker)
    for at, codes in forest.categories().items():
        rounded[at] = whole_codes(blanked([features[at]], marker)[0], codes, np.floor)
    return affine(forest.of(rounded), 1, base)


def _rounded(features: Features, marker: float) -> list[Feature]:
    return blanked(as_float32(features), float(np.float32(marker)))


def _coded(learner: Json, x: Data) -> list[Feature]:
    """A column of the type `category` becomes its codes: those of the fitting, if the model has kept them."""
    features, stored = list(x.features), _stored_categories(learner)
    for at in category_places(x.sample):
        categories = _categories(x.sample.iloc[:, at], stored[at]) if at in stored else known_names(features[at])
        refuse_others(features[at], categories)
        features[at] = positions(features[at], categories)
    return features


def _categories(column: Any, stored: list[Any]) -> list[Any]:
    """In the order of their codes."""
    given = column.cat.categories.tolist() if hasattr(column, "cat") else []
    if stored == _as_stored(given):
        return given
    if not all(each.isascii() for each in stored if isinstance(each, bytes)):
        raise CaptureError(
            f"XGBoost keeps only a part of the categories of {column.name!r}, as some are not ASCII. Give that column "
            "the type `category` with the very categories that it was fitted with"
        )
    return [each.decode() if isinstance(each, bytes) else each for each in stored]


def _stored_categories(learner: Json) -> dict[int, list[Any]]:
    """For each column that has them, as numbers or as bytes. Releases before 3.1 keep none."""
    booster = learner["gradient_booster"]
    columns = booster.get("gbtree", booster)["model"].get("cats", {}).get("enc", ())
    return {
        at: _cut(bytes(byte % 256 for byte in own["values"]), own["offsets"]) if "offsets" in own else own["values"]
        for at, own in enumerate(columns)
        if own["values"]
    }


def _as_stored(categories: list[Any]) -> list[Any]:
    """XGBoost joins strings in UTF-8, and cuts them apart by their lengths in characters."""
    if not all(isinstance(each, str) for each in categories):
        return categories
    return _cut("".join(categories).encode(), list(accumulate(map(len, categories), initial=0)))


def _cut(text: bytes, offsets: Sequence[int]) -> list[bytes]:
    return [text[start:stop] for start, stop in pairwise(offsets)]


def _forest(booster: Json, rounds: int | None, size: int) -> Forest:
    model = booster.get("gbtree", booster)["model"]
    trees = model["trees"][: None if rounds is None else model["iteration_indptr"][rounds]]
    factors = booster.get("weight_drop", [1.0] * len(trees))
    branches: dict[Any, Branch] = {}
    weights = {}
    for number, (tree, score, factor) in enumerate(zip(trees, model["tree_info"], factors, strict=False)):
        spans = zip(tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True)
        sets = {node: tuple(tree["categories"][start : start + count]) for node, start, count in spans}
        conditions = np.array(tree["split_conditions"], np.float32).tolist()
        for node, (left, right) in enumerate(zip(tree["left_children"], tree["right_children"], strict=True)):
            if left >= 0:
                mode, values = ("not in", sets[node]) if node in sets else ("<", (conditions[node],))
                test = Test(tree["split_indices"][node], mode, values, bool(tree["default_left"][node]))
                branches[number, node] = (test, (number, left), (number, right))
            elif int(tree["tree_param"]["size_leaf_vector"]) > 1:
                # From release 3.2 on, a leaf's right child is its place among the leaves' vectors.
                vectors, at = (tree["leaf_weights"], right) if "leaf_weights" in tree else (tree["base_weights"], node)
                weights[number, node] = {each: factor * vectors[at * size + each] for each in range(size)}
            else:
                weights[number, node] = {score: factor * conditions[node]}
    return Forest(branches, [(number, 0) for number in range(len(trees))], weights, size)
