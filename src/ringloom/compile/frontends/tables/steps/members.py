"""Reads the members of an ensemble so that like work is done once: trees make one forest, and lines one product."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ringloom.client.columns import Floats
from ringloom.compile.frontends.tables.algebra import Features, Linear, as_float32, computed, linear
from ringloom.compile.frontends.tables.features import Mixed, Operation
from ringloom.compile.frontends.tables.reading import Data, read
from ringloom.compile.frontends.tables.scores import indicators, joined, logistic, numbers, runs, softmax
from ringloom.compile.frontends.tables.steps.trees import forest_of

Members = Sequence[tuple[Any, Data]]
"""Fitted estimators, each with its input."""


def on(estimators: Sequence[Any], x: Data) -> Members:
    return [(estimator, x) for estimator in estimators]


def first_method(estimator: Any, *methods: str) -> str:
    return next(method for method in methods if hasattr(estimator, method))


def are_trees(members: Members) -> bool:
    """Whether each is one of scikit-learn's own trees, of a single target."""
    return all(type(each).__module__.startswith("sklearn.tree") and each.n_outputs_ == 1 for each, _ in members)


def node_values(members: Members) -> list[Floats]:
    """For each tree, the prediction or the probabilities of each node."""
    return [tree.tree_.value[:, 0] for tree, _ in members]


def leaf_sum(members: Members, values: Sequence[Floats]) -> Features:
    """The sum over the trees of the leaf's values, which each tree has as [nodes, scores]."""
    features, columns = _shared([x.features for _, x in members])
    return forest_of([each.tree_ for each, _ in members], values, columns).of(as_float32(features))


def responses(members: Members, method: str) -> list[Features]:
    """What a method of each member gives, as numbers."""
    if method == "predict" and hasattr(members[0][0], "classes_"):
        pairs = zip(members, votes_of(members), strict=True)
        return _together([linear(own, np.asarray(each.classes_, np.float64)) for (each, _), own in pairs])
    if are_trees(members):
        return _of_trees(members, node_values(members))
    return _together([numbers(read(each, method, x)) for each, x in members])


def votes_of(members: Members) -> list[Features]:
    """For each member and each of its `classes_`, whether it predicts that class."""
    trees = {at: member for at, member in enumerate(members) if are_trees([member])}
    own = list(trees.values())
    found = dict(zip(trees, _of_trees(own, [np.eye(y.shape[1])[y.argmax(1)] for y in node_values(own)]), strict=True))
    labels = {at: read(each, "predict", x) for at, (each, x) in enumerate(members) if at not in trees}
    for classes in dict.fromkeys(y.classes for y in labels.values()):
        alike = [at for at, y in labels.items() if y.classes == classes]
        scores = joined(_together([labels[at].features for at in alike]))
        for at, chosen in zip(alike, runs(indicators(Data(scores, None, classes)), len(classes)), strict=True):
            found[at] = [dict(zip(classes, chosen, strict=True))[label] for label in members[at][0].classes_.tolist()]
    return [found[at] for at in range(len(members))]


def _of_trees(members: Members, values: Sequence[Floats]) -> list[Features]:
    ends = np.cumsum([0, *(y.shape[1] for y in values)])
    spread = [np.pad(y, [(0, 0), (ends[at], ends[-1] - ends[at + 1])]) for at, y in enumerate(values)]
    scores = leaf_sum(members, spread) if members else []
    return [scores[ends[at] : ends[at + 1]] for at in range(len(members))]


def _shared(parts: Sequence[Features]) -> tuple[Features, list[Any]]:
    """The features of all parts without repeats, and where those of each part stand among them."""
    places = {feature: at for at, feature in enumerate(dict.fromkeys(joined(parts)))}
    return list(places), [np.array([places[feature] for feature in part]) for part in parts]


def _together(parts: list[Features]) -> list[Features]:
    """The same features. Where each part is linear, or has the same link function, one operation makes them all."""
    makers = [{each.operation for each in part if isinstance(each, Mixed)} for part in parts]
    if len(parts) == 1 or any(len(each) != 1 for each in makers):
        return parts
    operations: list[Operation] = [each.pop() for each in makers]
    functions: list[Any] = [each.smooth for each in operations]
    if all(isinstance(each, Linear) for each in functions):
        inputs, columns = _shared(_together([each.operands[0] for each in operations]))
        picks = [torch.eye(len(inputs), dtype=torch.float64)[each] for each in columns]
        matrix = torch.cat([each.matrix @ pick for each, pick in zip(functions, picks, strict=True)])
        widths = [len(each.matrix) for each in functions]
        results = linear(inputs, matrix, torch.cat([f.bias.expand(len(f.matrix)) for f in functions]))
    elif set(functions) in ({logistic}, {softmax}) and len({len(each.operands[0]) for each in operations}) == 1:
        inputs = joined(_together([each.operands[0] for each in operations]))
        results = computed(lambda x: functions[0](x.unflatten(1, (len(parts), -1))).flatten(1), inputs)
        widths = [len(results) // len(parts)] * len(parts)
    else:
        return parts
    starts = np.cumsum([0, *widths])
    return [
        [results[at + y.item] if isinstance(y, Mixed) else y for y in part]
        for at, part in zip(starts, parts, strict=False)
    ]
