"""LightGBM, from the text that it saves. It compares in float64."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.ckks.digits import FLOAT32_WHOLE
from ringloom.compile.frontends.tables.algebra import (
    Features,
    affine,
    as_float32,
    computed,
    filled,
    require_present,
)
from ringloom.compile.frontends.tables.features import Feature
from ringloom.compile.frontends.tables.forests import Branch, Forest, Test, set_bits
from ringloom.compile.frontends.tables.reading import Data, labelled, reads
from ringloom.compile.frontends.tables.scores import normalised, softmax
from ringloom.compile.frontends.tables.steps.boosters.inputs import (
    ByName,
    blanked,
    category_places,
    positions,
    require_order,
    whole_codes,
    with_categories,
)
from ringloom.support.errors import CaptureError

Fields = dict[str, list[str]]
"""The lines `name=word word …` of the text's head, or of one tree."""

_ZERO = float(np.float32(1e-35))
"""LightGBM takes any number of this size or less as 0."""
# The bits of a node's `decision_type`. The two above them say what counts as missing.
_IS_CATEGORICAL, _MISSING_GO_LEFT = 1, 2
_NOTHING_IS_MISSING, _ZERO_IS_MISSING = 0, 1
_LINKS: dict[str, Callable[[Tensor], Tensor] | None] = {
    **dict.fromkeys(["regression", "regression_l1", "huber", "fair", "quantile", "mape"]),
    **dict.fromkeys(["lambdarank", "rank_xendcg", "custom"]),
    **dict.fromkeys(["poisson", "gamma", "tweedie"], torch.exp),
    **dict.fromkeys(["binary", "multiclassova", "cross_entropy"], torch.sigmoid),
    "multiclass": softmax,
    "cross_entropy_lambda": F.softplus,
}


class LightGBMModel(ByName):
    """One of its estimators, or a `Booster`."""

    def feature_names(self) -> Sequence[str] | None:
        names: list[str] = _booster(self.model).feature_name()
        return None if names == [f"Column_{at}" for at in range(len(names))] else names

    @property
    def feature_names_in_(self) -> Sequence[str]:
        """An underscore may have been a space."""
        return () if "_" in "".join(names := super().feature_names_in_) else names

    def typed(self, frame: Any) -> Any:
        """LightGBM keeps the lists of categories, and leaves it to the frame's types which columns they belong to."""
        booster = _booster(self.model)
        count = len(booster.pandas_categorical or ())
        if count in (0, len(category_places(frame))):
            return frame
        words = {at for at, dtype in enumerate(frame.dtypes) if dtype.kind == "O"}
        named = booster.params.get("categorical_column") or booster.params.get("categorical_feature") or ()
        for places in (words, words | {at for at in named if isinstance(at, int)}):
            if len(places) == count:
                return with_categories(frame, dict(zip(sorted(places), booster.pandas_categorical, strict=True)))
        raise CaptureError(f"it was fitted on {count} columns of the type `category`. Give those that type again")

    def read_booster(self, x: Data) -> Features:
        return _linked(*_scores(self.model, x))


@reads("LGBMModel", "predict")
def _prediction(step: Any, x: Data) -> Features:
    return _linked(*_scores(step, x))


@reads("LGBMClassifier", "decision_function")
def _raw(step: Any, x: Data) -> Features:
    return _scores(step, x)[1]


@reads("LGBMClassifier", "predict_proba")
def _probabilities(step: Any, x: Data) -> Features:
    predictions = _prediction(step, x)
    return predictions if callable(step.objective_) or len(predictions) > 1 else computed(normalised, predictions)


@reads("LGBMClassifier", "predict")
def _label(step: Any, x: Data) -> Data | Features:
    """With an objective of the user's own, it gives scores."""
    head, scores = _scores(step, x)
    if callable(step.objective_):
        return _linked(head, scores)
    if len(scores) == 1 and _LINKS[head["objective"][0]] is not torch.sigmoid:
        scores = affine(_linked(head, scores), 1, -0.5)
    return labelled(scores, step.classes_[: max(len(scores), 2)])


def _booster(model: Any) -> Any:
    return model.booster_ if hasattr(model, "fit") else model


def _linked(head: Fields, scores: Features) -> Features:
    name, *options = head["objective"]
    slope = next((float(each.removeprefix("sigmoid:")) for each in options if each.startswith("sigmoid:")), 1.0)
    rounds = int(head["rounds"][0]) if "average_output" in head else 1
    scores = affine(scores, slope / rounds)
    link = (lambda y: y * y.abs()) if "sqrt" in options else _LINKS[name]
    return computed(link, scores) if link else scores


def _scores(model: Any, x: Data) -> tuple[Fields, Features]:
    """The head of the model's text, and the sums of its trees up to the best iteration."""
    booster = _booster(model)
    require_order(booster.feature_name(), x.sample)
    if hasattr(model, "fit") and model.get_params().get("pred_early_stop"):
        raise CaptureError("pred_early_stop is not supported. Turn it off with set_params(pred_early_stop=False)")
    text = booster.model_to_string().partition("\nend of trees")[0]
    head, *trees = map(_fields, re.split(r"\nTree=\d+\n", text))
    size, width = int(head["num_tree_per_iteration"][0]), len(x.features)
    head = {"objective": ["custom"], "rounds": [str(len(trees) // size)]} | head
    if (name := head["objective"][0]) not in _LINKS:
        raise CaptureError(f"its objective {name} is not supported. Fit it with one of {', '.join(_LINKS)}")
    linear = sorted({int(column) for tree in trees for column in tree.get("leaf_features", ())})
    forest = _forest(trees, size, width, linear)
    features = _as_compared(x, booster.pandas_categorical or (), forest)
    for at in forest.categories():
        known = {int(code) for code in head["feature_infos"][at].split(":")} - {-1}
        features[at] = whole_codes(features[at], known, np.trunc)
    zeroed = {test.column - width for test in forest.tests if test.column >= width}
    again = blanked([each if at in zeroed else 0.0 for at, each in enumerate(features)], 0.0, _ZERO)
    scores = forest.of([*features, *again])
    if not linear:
        return head, scores

    def on_lines(y: Tensor, x: Tensor) -> Tensor:
        return y[:, :size] + (y[:, size:].unflatten(1, (-1, size)) * x[:, :, None]).sum(1)

    return head, computed(on_lines, scores, filled([features[at] for at in linear], [0.0] * len(linear)))


def _fields(text: str) -> Fields:
    lines = (line.partition("=") for line in text.splitlines())
    return {name: words.split() for name, _, words in lines}


def _as_compared(x: Data, categories: Sequence[Sequence[Any]], forest: Forest) -> list[Feature]:
    """Categories become their codes, and an unknown one is missing. An array of whole numbers becomes float32."""
    features = list(x.features)
    for at, own in zip(category_places(x.sample), categories, strict=False):
        features[at] = positions(features[at], own)
    is_large = any(FLOAT32_WHOLE <= abs(value) < 1e30 for test in forest.tests for value in test.values)
    if is_large and getattr(x.sample, "dtype", np.dtype(float)).kind in "iu":
        # A missing value would make the array one of floats, which LightGBM does not round.
        require_present(features)
        return as_float32(features)
    return features


def _forest(trees: Sequence[Fields], size: int, width: int, linear: Sequence[int]) -> Forest:
    """Its scores are the `size` constants, and then as many slopes for each of the `linear` columns."""
    branches: dict[Any, Branch] = {}
    weights: dict[Any, dict[int, float]] = {}
    for number, tree in enumerate(trees):
        score = number % size
        for node, children in enumerate(zip(tree["left_child"], tree["right_child"], strict=True)):
            left, right = ((number, int(child)) for child in children)
            branches[number, node] = (_test(tree, node, width), left, right)
        terms = zip(tree.get("leaf_features", ()), tree.get("leaf_coeff", ()), strict=True)
        for leaf, value in enumerate(tree["leaf_value"]):
            key: Any = (number, ~leaf)
            line = {score: float(tree.get("leaf_const", tree["leaf_value"])[leaf])}
            # A linear leaf falls back on its plain value if one of its columns is missing.
            for _ in range(int(tree["num_features"][leaf]) if "num_features" in tree else 0):
                column, slope = next(terms)
                line[(1 + linear.index(int(column))) * size + score] = float(slope)
                branches[key] = (Test(int(column), ">", (math.inf,), True), (key, "missing"), (key, "present"))
                weights[key, "missing"], key = {score: float(value)}, (key, "present")
            weights[key] = line
    roots = [(number, 0 if tree["left_child"] else ~0) for number, tree in enumerate(trees)]
    return Forest(branches, roots, weights, size * (1 + len(linear)))


def _test(tree: Fields, node: int, width: int) -> Test:
    """Whether a row goes left. The columns from `width` on are the same again, with 0 as a missing value."""
    column, kind = int(tree["split_feature"][node]), int(tree["decision_type"][node])
    threshold = float(tree["threshold"][node])
    if kind & _IS_CATEGORICAL:
        start, stop = map(int, tree["cat_boundaries"][int(threshold) :][:2])
        return Test(column, "in", set_bits(tree["cat_threshold"][start:stop]), False)
    goes_left = threshold >= 0 if kind >> 2 == _NOTHING_IS_MISSING else bool(kind & _MISSING_GO_LEFT)
    column += width if kind >> 2 == _ZERO_IS_MISSING else 0
    if abs(threshold) <= _ZERO:
        return Test(column, "<=", (_ZERO,), goes_left) if threshold >= 0 else Test(column, "<", (-_ZERO,), goes_left)
    return Test(column, "<=", (threshold,), goes_left)
