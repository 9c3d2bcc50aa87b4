"""Estimators of scikit-learn, XGBoost and LightGBM, through their ONNX converters.

A pipeline's first steps, as far as they work column by column, run as they are: see `front.py`. The converters round
thresholds to float32 and drop some directions for missing values, so those are put back from the fitted trees.
"""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import skl2onnx
import torch
from skl2onnx.common import shape_calculator
from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from ringloom.client.columns import Column, Floats, is_frame
from ringloom.compile.frontends.model.tables import Table
from ringloom.compile.frontends.onnx.front import Mixed
from ringloom.compile.frontends.onnx.graph import Graph, attributes_of
from ringloom.compile.frontends.onnx.learners import Labelled
from ringloom.compile.frontends.onnx.tables import Feeds, OfTable, feeds_of, import_table
from ringloom.compile.frontends.onnx.trees import TREES
from ringloom.errors import CaptureError

METHODS = ("predict", "predict_proba", "decision_function", "transform")
_LARGEST = float(np.finfo(np.float32).max) / 2


def import_estimator(
    estimator: Any, method: str, table: Table, ranges: object, earlier: Sequence[Column], tolerance: float
) -> tuple[OfTable, tuple[str, ...]]:
    """The function to capture, and the names of its result's columns."""
    if method not in METHODS or not hasattr(estimator, method):
        raise CaptureError(f"build takes one of an estimator's methods {', '.join(METHODS)}, and it has no {method}")
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        raise CaptureError(f"the {type(estimator).__name__} is not fitted; call fit before build") from None

    def reference(table: Table, values: Floats) -> list[np.ndarray]:
        with warnings.catch_warnings(action="ignore"):
            return [_dense(getattr(estimator, method)(table.as_given(values)))]

    try:
        (known,) = reference(table, table.values)
    except Exception as error:  # It is another library's code, and may raise anything.
        raise CaptureError(f"the estimator's {method} fails on the calibration: {error}") from error

    def attempt(table: Table) -> OfTable:
        steps = _steps(getattr(estimator, "best_estimator_", estimator))

        def with_front(count: int) -> OfTable:
            with warnings.catch_warnings(action="ignore"):
                graph, feeds = _convert(steps[:count], steps[count:], method, table)
                return _matching(graph, feeds, table, ranges, lambda values: reference(table, values), known, tolerance)

        # The longest front that works column by column. Only a transformer's last step can be part of it.
        for count in range(len(steps) if method == "transform" else len(steps) - 1, 0, -1):
            with suppress(Mixed):
                return with_front(count)
        return with_front(0)

    model = import_table(attempt, reference, table, earlier, tolerance)
    return model, _names(estimator, method, known)


def _steps(estimator: Any) -> list[Any]:
    if not isinstance(estimator, Pipeline):
        return [] if estimator in (None, "passthrough") else [estimator]
    return [step for _, each in estimator.steps for step in _steps(each)]


def _dense(x: Any) -> np.ndarray:
    """A table as a plain array. A pandas category becomes its code, which is what the libraries that take one read."""
    if is_frame(x):
        x = x.apply(lambda column: column.cat.codes.where(column.notna()) if column.dtype == "category" else column)
    return np.asarray(x.toarray() if hasattr(x, "toarray") else x)


def _names(estimator: Any, method: str, result: np.ndarray) -> tuple[str, ...]:
    names = getattr(estimator, "classes_", ())
    if method == "transform":
        with suppress(AttributeError, ValueError):
            names = estimator.get_feature_names_out()
    if result.ndim == 1:
        return ("prediction" if method == "predict" else "score",)
    return tuple(map(str, names if len(names) == result.shape[1] else range(result.shape[1])))


def _convert(front: Sequence[Any], rest: Sequence[Any], method: str, table: Table) -> tuple[Graph, Feeds]:
    """The graph of the `rest` of a pipeline's steps, and the function that runs its `front` to feed that graph."""

    def prepared(values: Floats) -> Any:
        x = table.as_given(values)
        with warnings.catch_warnings(action="ignore"):
            for step in front:
                x = step.transform(x)
        return x

    first = prepared(table.values[:2])
    by_name = bool(rest) and is_frame(first) and hasattr(rest[0], "transformers_")
    if front and (by_name or _dense(first).dtype.kind not in "biuf"):
        raise Mixed("the next step takes columns by name, or strings")
    types = [("x", FloatTensorType([None, first.shape[1]]))]
    if by_name:
        kinds = ({type(each) for each in column.categories} for column in table.columns)
        tensors = (
            StringTensorType if str in own else Int64TensorType if own == {int} else FloatTensorType for own in kinds
        )
        types = [(column.name, kind([None, 1])) for column, kind in zip(table.columns, tensors, strict=True)]
    graph = Graph(_to_onnx(rest, types, method) if rest else onnx.parser.parse_model(_IDENTITY))
    exact = _restore_splits(graph, rest[-1]) if rest else False
    if by_name:
        return graph, feeds_of(graph, table)
    return graph, lambda values: {"x": _dense(prepared(values)).astype("f8" if exact and len(rest) == 1 else "f4")}


_IDENTITY = '<ir_version: 8, opset_import: ["": 17]> front (float[N, M] x) => (float[N, M] y) { y = Identity(x) }'


def _to_onnx(steps: Sequence[Any], types: list[Any], method: str) -> onnx.ModelProto:
    *others, last = steps
    last = _for_conversion(last)
    pipeline = Pipeline([(f"step{at}", step) for at, step in enumerate([*others, last])]) if others else last
    plain = {"zipmap": False} if is_classifier(last) else {}
    raw = {"raw_scores": True} if method == "decision_function" else {}
    for options in ({**plain, **raw}, raw, plain, {}):
        try:
            return skl2onnx.convert_sklearn(
                pipeline, initial_types=types, options={id(last): options}, target_opset={"": 18, "ai.onnx.ml": 3}
            )
        except Exception as error:  # Converters raise many kinds.
            failure = error
    cause = str(failure.__cause__ or failure).strip().partition("\n")[0][:300]
    raise CaptureError(f"skl2onnx cannot convert the {type(last).__name__}: {cause}") from failure


def _for_conversion(estimator: Any) -> Any:
    """A copy of the estimator that its converter accepts. It also registers the converters of XGBoost and LightGBM."""
    estimator, library = copy.deepcopy(estimator), type(estimator).__module__.partition(".")[0]
    for tree in _trees(estimator):
        # A split between the missing values and all others has an infinite threshold.
        np.clip(tree.threshold, -_LARGEST, _LARGEST, out=tree.threshold)
    if library == "xgboost":
        from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost as convert

        estimator.get_booster().feature_names = None
    elif library == "lightgbm":
        from onnxmltools.convert.lightgbm.operator_converters.LightGbm import convert_lightgbm as convert
    else:
        return estimator
    options: dict[str, Any]
    if is_classifier(estimator):
        shapes = shape_calculator.calculate_linear_classifier_output_shapes
        options = {"zipmap": [False], "nocl": [False]}
    else:
        shapes = shape_calculator.calculate_linear_regressor_output_shapes
        options = {"split": None}
    skl2onnx.update_registered_converter(
        type(estimator), f"ringloom{type(estimator).__name__}", shapes, convert, options=options
    )
    return estimator


def _trees(estimator: Any) -> list[Any]:
    """An estimator's classic scikit-learn trees, in the order in which their converter numbers them."""
    members = getattr(estimator, "estimators_", [estimator])
    members = members.ravel() if isinstance(members, np.ndarray) else members
    return [each.tree_ for each in members] if all(hasattr(each, "tree_") for each in members) else []


def _restore_splits(graph: Graph, estimator: Any) -> bool:
    """Gives the nodes their exact thresholds, and returns whether the library compares in float64."""
    ensembles = [node for node in graph.nodes if node.op_type in TREES]
    if len(ensembles) != 1:
        return False
    attributes, own = attributes_of(ensembles[0]), _trees(estimator)
    thresholds = np.array(attributes["nodes_values"], np.float64)
    missing = attributes["nodes_missing_value_tracks_true"]
    places = list(zip(attributes["nodes_treeids"], attributes["nodes_nodeids"], strict=True))
    if own:
        thresholds = np.array([own[tree].threshold[node] for tree, node in places])
        missing = [own[tree].missing_go_to_left[node] for tree, node in places]
    elif hasattr(estimator, "_predictors"):
        trees = [tree.nodes["num_threshold"] for each in estimator._predictors for tree in each]
        thresholds = np.array([trees[tree][node] for tree, node in places])
    elif hasattr(estimator, "booster_"):
        exact = {(tree, column, np.float32(t)): t for tree, column, t in _lightgbm_splits(estimator.booster_)}
        keys = zip(attributes["nodes_treeids"], attributes["nodes_featureids"], thresholds.astype("f4"), strict=True)
        thresholds = np.array([exact.get(key, key[2]) for key in keys], np.float64)
    else:
        return False
    changes = {
        "nodes_values_as_tensor": onnx.numpy_helper.from_array(thresholds),
        "nodes_missing_value_tracks_true": list(map(int, missing)),
    }
    kept = [each for each in ensembles[0].attribute if each.name not in (*changes, "nodes_values")]
    ensembles[0].ClearField("attribute")
    ensembles[0].attribute.extend([*kept, *(onnx.helper.make_attribute(*each) for each in changes.items())])
    return not own


def _lightgbm_splits(booster: Any) -> Iterator[tuple[int, int, float]]:
    waiting = [(number, tree["tree_structure"]) for number, tree in enumerate(booster.dump_model()["tree_info"])]
    while waiting:
        number, node = waiting.pop()
        if "threshold" in node:
            waiting += [(number, node["left_child"]), (number, node["right_child"])]
            if not isinstance(node["threshold"], str):
                yield number, node["split_feature"], node["threshold"]


def _matching(
    graph: Graph,
    feeds: Feeds,
    table: Table,
    ranges: object,
    reference: Callable[[Floats], Sequence[Any]],
    known: np.ndarray,
    tolerance: float,
) -> OfTable:
    """The output of the graph, or the column of one, that comes nearest to what the method gives."""
    model = OfTable(graph, feeds, table, ranges, reference)
    if model.front.categorical:
        return model
    dtype = torch.from_numpy(np.zeros(0, known.dtype if known.dtype.kind in "biuf" else int)).dtype
    tail = known.shape[1:]

    def shaping(column: int | None) -> Callable[[Any], Any]:
        def shape(y: Any) -> Any:
            if isinstance(y, Labelled):
                return y._replace(indices=y.indices.reshape(-1, *tail))
            return (y if column is None else y[..., column]).reshape(-1, *tail).to(dtype)

        return shape

    def count_misses(choice: tuple[str, int | None]) -> int:
        model.choose([choice[0]], shaping(choice[1]))
        try:
            return int(model.misses(table.values[:256], tolerance).sum())
        except (RuntimeError, TypeError):
            return len(table.values)

    output, column = min(((name, column) for name in graph.outputs for column in (None, -1)), key=count_misses)
    model.choose([output], shaping(column))
    return model
