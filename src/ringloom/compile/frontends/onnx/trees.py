"""The tree ensembles of `ai.onnx.ml`. With the attribute `tested`, a node takes the outcomes of its forest's tests."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ringloom.compile.frontends.onnx.learners import classified, transformed
from ringloom.compile.frontends.onnx.operators.table import defines
from ringloom.compile.frontends.tables.algebra import constant
from ringloom.compile.frontends.tables.forests import Branch, Forest, Test
from ringloom.support.errors import CaptureError

TREES = ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")
_MODES = {"LEQ": "<=", "LT": "<", "GTE": ">=", "GT": ">", "EQ": "in", "NEQ": "not in", "MEMBER": "in"}
_POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")


def _listed(attributes: Mapping[str, Any], name: str) -> list[Any]:
    """An attribute that may come as a list, or with more precision as a tensor."""
    return list(np.ravel(attributes.get(f"{name}_as_tensor", attributes.get(name, []))).tolist())


def _labels(attributes: Mapping[str, Any]) -> Sequence[Any]:
    return attributes.get("classlabels_int64s") or attributes.get("classlabels_strings") or ()


def forest_of(attributes: Mapping[str, Any]) -> Forest:
    aggregate = attributes.get("aggregate_function", "SUM")
    aggregate = aggregate if isinstance(aggregate, str) else _AGGREGATES[aggregate]
    if aggregate not in ("SUM", "AVERAGE"):
        raise CaptureError(f"it takes the {aggregate} of its trees, and only their sum or average is supported")
    size = attributes.get("n_targets", 1)
    if labels := _labels(attributes):
        size = 1 if len(labels) == 2 and len(set(attributes["class_ids"])) == 1 else len(labels)
    branches, roots, weights = _of_opset_5(attributes) if "tree_roots" in attributes else _by_tree(attributes, size)
    count = len(roots) if aggregate == "AVERAGE" else 1
    shares = defaultdict(dict, {key: {at: w / count for at, w in own.items()} for key, own in weights.items()})
    return Forest(branches, roots, shares, size)


_Trees = tuple[dict[Any, Branch], list[Any], Mapping[Any, Mapping[int, float]]]


def _by_tree(attributes: Mapping[str, Any], size: int) -> _Trees:
    """The operators before opset 5 name a node by its tree and its number."""
    names = ("treeids", "nodeids", "featureids", "modes", "values", "truenodeids", "falsenodeids")
    columns = [_listed(attributes, f"nodes_{name}") for name in names]
    missing = _listed(attributes, "nodes_missing_value_tracks_true") or [0] * len(columns[0])
    roots: dict[int, tuple[int, int]] = {}
    branches: dict[Any, Branch] = {}
    for tree, node, column, mode, value, true, false, holds in zip(*columns, missing, strict=True):
        roots.setdefault(tree, (tree, node))
        if mode != "LEAF":
            branches[tree, node] = (
                _test(column, mode.removeprefix("BRANCH_"), (value,), holds),
                (tree, true),
                (tree, false),
            )
    weights: dict[Any, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    stem = "class" if _labels(attributes) else "target"
    listed = (_listed(attributes, f"{stem}_{name}") for name in ("treeids", "nodeids", "ids", "weights"))
    for tree, node, target, weight in zip(*listed, strict=True):
        weights[tree, node][target if size > 1 else 0] += weight
    return branches, list(roots.values()), weights


def _of_opset_5(attributes: Mapping[str, Any]) -> _Trees:
    names = ("featureids", "modes", "splits", "trueleafs", "truenodeids", "falseleafs", "falsenodeids")
    columns = [_listed(attributes, f"nodes_{name}") for name in names]
    missing = _listed(attributes, "nodes_missing_value_tracks_true") or [0] * len(columns[0])
    members = np.array(_listed(attributes, "membership_values"))
    sets = iter(np.split(members, np.flatnonzero(np.isnan(members))))
    branches: dict[Any, Branch] = {}
    for at, (column, number, split, *children, holds) in enumerate(zip(*columns, missing, strict=True)):
        mode = list(_MODES)[number]
        values = tuple(v for v in next(sets).tolist() if v == v) if mode == "MEMBER" else (split,)
        branches[0, at] = _test(column, mode, values, holds), tuple(children[:2]), tuple(children[2:])
    leaves = zip(attributes["leaf_targetids"], _listed(attributes, "leaf_weights"), strict=True)
    weights = {(1, at): {target: weight} for at, (target, weight) in enumerate(leaves)}
    return branches, [(0, root) for root in attributes["tree_roots"]], weights


def _test(column: int, mode: str, values: tuple[float, ...], holds_if_missing: int) -> Test:
    """NaN differs from every number, whatever the node says of missing values."""
    return Test(column, _MODES[mode], values, bool(holds_if_missing) or mode == "NEQ")


def _scores(x: Tensor, attributes: Mapping[str, Any]) -> Tensor:
    forest = forest_of(attributes)
    if not forest.tests:
        raise CaptureError("none of its trees has a branch, so its result is constant")
    scores = forest.scores(x if "tested" in attributes else forest.outcomes_of_tensor(x))
    return scores + constant((_listed(attributes, "base_values") or [0])[-forest.size :])


@defines("TreeEnsemble TreeEnsembleRegressor")
def _regress(x: Tensor, post_transform: str | int = "NONE", **attributes: Any) -> Tensor:
    name = post_transform if isinstance(post_transform, str) else _POST_TRANSFORMS[post_transform]
    return transformed(_scores(x, attributes), name)


@defines("TreeEnsembleClassifier")
def _classify(x: Tensor, post_transform: str = "NONE", **attributes: Any) -> Any:
    # onnxruntime takes one score from weights that are never negative for a probability, whatever the transform.
    is_share = min(_listed(attributes, "class_weights")) >= 0
    return classified(_scores(x, attributes), post_transform, _labels(attributes), 0.5 * is_share)
