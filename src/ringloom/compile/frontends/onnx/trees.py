"""Ensembles of trees. A leaf is reached where none of the tests on its path fails, and failures add up linearly."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ringloom.compile.frontends.model.rules.tables import is_none, sparse_linear
from ringloom.compile.frontends.onnx.learners import classified, transformed
from ringloom.compile.frontends.onnx.operators.table import constant, defines
from ringloom.errors import CaptureError

TREES = ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")
_MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
_POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")


class Test(NamedTuple):
    """A node's test of one column. `mode`, such as "LEQ", compares it with `values`: a threshold, or a set."""

    column: int
    mode: str
    values: tuple[float, ...]
    holds_if_missing: bool

    def holds(self, x: np.ndarray) -> np.ndarray:
        """The outcome of the test on float64 values, in which NaN means missing."""
        if self.mode in ("EQ", "NEQ", "MEMBER"):
            result = np.isin(x, self.values) != (self.mode == "NEQ")
        else:
            is_below = x <= self.values[0] if self.mode in ("LEQ", "GT") else x < self.values[0]
            result = is_below != (self.mode in ("GT", "GTE"))
        return np.where(np.isnan(x), self.holds_if_missing, result)


class Tested(Protocol):
    """A tree's input whose columns the client compares exactly."""

    def outcomes(self, tests: tuple[Test, ...]) -> Tensor: ...


def _outcomes(x: Tensor | Tested, tests: tuple[Test, ...]) -> Tensor:
    if not isinstance(x, Tensor):
        return x.outcomes(tests)
    if any(test.mode in ("EQ", "NEQ", "MEMBER") for test in tests):
        raise CaptureError("it tests for equality with a value that the server has computed, which cannot be exact")
    # x < t is −x > −t, and the other two are the opposites.
    signs = constant([1 if test.mode in ("GT", "LEQ") else -1 for test in tests])
    greater = x[:, torch.tensor([test.column for test in tests])] * signs > constant([t.values for t in tests]) * signs
    opposite = constant([test.mode in ("LEQ", "GTE") for test in tests])
    return greater * (1 - 2 * opposite) + opposite


Node = tuple[Test, Any, Any]
"""A test, and the keys of what follows if it holds and if it fails. A key that names no node names a leaf."""


def _leaves(nodes: Mapping[Any, Node], roots: Sequence[Any]) -> Iterator[tuple[Any, dict[Test, bool]]]:
    """Each leaf that can be reached, with the outcomes on its path."""
    waiting: list[tuple[Any, dict[Test, bool], int]] = [(root, {}, 0) for root in reversed(roots)]
    while waiting:
        key, path, depth = waiting.pop()
        if key not in nodes:
            yield key, path
            continue
        if depth > len(nodes):
            raise CaptureError("its nodes form a cycle, so the file is damaged")
        test, *children = nodes[key]
        for outcome, child in ((False, children[1]), (True, children[0])):
            if path.get(test, outcome) == outcome:
                waiting.append((child, {**path, test: outcome}, depth + 1))


def _scores(
    x: Any,
    nodes: Mapping[Any, Node],
    roots: Sequence[Any],
    weights: Mapping[Any, Mapping[int, float]],
    size: int,
    aggregate: str,
) -> Tensor:
    if aggregate not in ("SUM", "AVERAGE"):
        raise CaptureError(f"it takes the {aggregate} of its trees, and only their sum or average is supported")
    leaves = []
    tests: dict[Test, int] = {}
    base = np.zeros(size)  # from the trees that are a single leaf
    for key, path in _leaves(nodes, roots):
        if not path:
            base[list(weights[key])] += list(weights[key].values())
        elif any(weights[key].values()):
            leaves.append((weights[key], path))
    # A test with the outcome t, 0 or 1, fails by 1 − t on a path that needs it to hold, and by t on the others.
    failures = [
        (row, tests.setdefault(test, len(tests)), -1 if outcome else 1)
        for row, (_, path) in enumerate(leaves)
        for test, outcome in path.items()
    ]
    if not leaves:
        raise CaptureError("none of its trees has a branch, so its result is constant")
    counts = _times(_outcomes(x, tuple(tests)), failures, len(leaves)) + constant([sum(p.values()) for _, p in leaves])
    reached = is_none(counts, max(len(path) for _, path in leaves))
    total = _times(reached, [(at, row, w) for row, (own, _) in enumerate(leaves) for at, w in own.items() if w], size)
    return (total + constant(base)) / (len(roots) if aggregate == "AVERAGE" else 1)


def _times(x: Tensor, entries: Sequence[tuple[int, int, float]], size: int) -> Tensor:
    """Each row of x times a sparse matrix of `size` rows, from its entries (row, column, value)."""
    rows, columns, values = zip(*entries, strict=True)
    product: Tensor = sparse_linear(x, torch.tensor(rows), torch.tensor(columns), constant(values), size)
    return product


def _listed(attributes: Mapping[str, Any], name: str) -> list[Any]:
    """An attribute that may come as a list, or with more precision as a tensor."""
    return list(np.ravel(attributes.get(f"{name}_as_tensor", attributes.get(name, []))).tolist())


def _ensemble(x: Any, attributes: Mapping[str, Any], stem: str, size: int) -> Tensor:
    """The scores of the operators before opset 5, which name a node by its tree and its number."""
    names = ("treeids", "nodeids", "featureids", "modes", "values", "truenodeids", "falsenodeids")
    columns = [_listed(attributes, f"nodes_{name}") for name in names]
    missing = _listed(attributes, "nodes_missing_value_tracks_true") or [0] * len(columns[0])
    roots: dict[int, tuple[int, int]] = {}
    nodes: dict[Any, Node] = {}
    for tree, node, column, mode, value, true, false, holds in zip(*columns, missing, strict=True):
        roots.setdefault(tree, (tree, node))
        if mode != "LEAF":
            test = Test(column, mode.removeprefix("BRANCH_"), (value,), bool(holds))
            nodes[tree, node] = test, (tree, true), (tree, false)
    weights: dict[Any, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    listed = (_listed(attributes, f"{stem}_{name}") for name in ("treeids", "nodeids", "ids", "weights"))
    for tree, node, target, weight in zip(*listed, strict=True):
        weights[tree, node][target if size > 1 else 0] += weight
    scores = _scores(x, nodes, list(roots.values()), weights, size, attributes.get("aggregate_function", "SUM"))
    return scores + constant((_listed(attributes, "base_values") or [0])[-size:])


@defines("TreeEnsembleRegressor")
def _regress(x: Any, n_targets: int = 1, post_transform: str = "NONE", **attributes: Any) -> Tensor:
    return transformed(_ensemble(x, attributes, "target", n_targets), post_transform)


@defines("TreeEnsembleClassifier")
def _classify(
    x: Any,
    classlabels_int64s: Any = None,
    classlabels_strings: Any = None,
    post_transform: str = "NONE",
    **attributes: Any,
) -> Any:
    labels = classlabels_int64s or classlabels_strings
    size = 1 if len(labels) == 2 and len(set(attributes["class_ids"])) == 1 else len(labels)
    # One score from weights that are never negative is a probability.
    is_share = post_transform == "NONE" and min(_listed(attributes, "class_weights")) >= 0
    return classified(_ensemble(x, attributes, "class", size), post_transform, labels, 0.5 * is_share)


@defines("TreeEnsemble")
def _ensemble_of_opset_5(
    x: Any, n_targets: int, aggregate_function: int = 1, post_transform: int = 0, **attributes: Any
) -> Tensor:
    names = ("featureids", "modes", "splits", "trueleafs", "truenodeids", "falseleafs", "falsenodeids")
    columns = [_listed(attributes, f"nodes_{name}") for name in names]
    missing = _listed(attributes, "nodes_missing_value_tracks_true") or [0] * len(columns[0])
    members = np.array(_listed(attributes, "membership_values"))
    sets = iter(np.split(members, np.flatnonzero(np.isnan(members))))
    nodes: dict[Any, Node] = {}
    for at, (column, mode, split, *children, holds) in enumerate(zip(*columns, missing, strict=True)):
        values = tuple(v for v in next(sets).tolist() if v == v) if _MODES[mode] == "MEMBER" else (split,)
        nodes[0, at] = Test(column, _MODES[mode], values, bool(holds)), tuple(children[:2]), tuple(children[2:])
    leaves = zip(attributes["leaf_targetids"], _listed(attributes, "leaf_weights"), strict=True)
    weights = {(1, at): {target: weight} for at, (target, weight) in enumerate(leaves)}
    roots = [(0, root) for root in attributes["tree_roots"]]
    scores = _scores(x, nodes, roots, weights, n_targets, _AGGREGATES[aggregate_function])
    return transformed(scores, _POST_TRANSFORMS[post_transform])
