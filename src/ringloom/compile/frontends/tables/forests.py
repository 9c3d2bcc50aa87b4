"""Ensembles of trees. A leaf is reached where none of the tests on its path fails, and failures add up linearly."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringloom.compile.frontends.model.rules.tables import is_none, sparse_linear
from ringloom.compile.frontends.tables.algebra import (
    Features,
    above,
    among,
    computed,
    constant,
    exceeds,
    missing,
    total,
)
from ringloom.compile.frontends.tables.features import Feature
from ringloom.support.errors import CaptureError

_OPPOSITES = {"<=": ">", "<": ">=", "not in": "in"}


class Test(NamedTuple):
    """A node's test of one column. `mode` is ">", ">=", "<=" or "<" with one of `values`, or "in" or "not in"."""

    column: int
    mode: str
    values: tuple[float, ...]
    holds_if_missing: bool


Branch = tuple[Test, Any, Any]
"""A test, and the keys of what follows if it holds and if it fails. A key that names no branch names a leaf."""


class Forest:
    """The sum of the `weights` of the leaves that a row reaches. A leaf has a weight for some of the `size` scores."""

    def __init__(
        self,
        branches: Mapping[Any, Branch],
        roots: Sequence[Any],
        weights: Mapping[Any, Mapping[int, float]],
        size: int,
    ) -> None:
        self.size = size
        self._base = np.zeros(size)  # from the trees that are a single leaf
        self._weights: list[Mapping[int, float]] = []
        self._paths: list[dict[Test, bool]] = []
        for key, path in _leaves(branches, roots):
            if not path:
                self._base[list(weights[key])] += list(weights[key].values())
            elif any(weights[key].values()):
                self._weights.append(weights[key])
                self._paths.append(path)
        self.tests = list(dict.fromkeys(test for path in self._paths for test in path))
        # A test with the outcome t, 0 or 1, fails by 1 − t on a path that needs it to hold, and by t on the others.
        numbers = {test: at for at, test in enumerate(self.tests)}
        self._failures = _entries(
            [
                (row, numbers[test], 1 - 2 * holds)
                for row, path in enumerate(self._paths)
                for test, holds in path.items()
            ]
        )
        self._leaves = _entries([(at, row, w) for row, own in enumerate(self._weights) for at, w in own.items() if w])

    def categories(self) -> dict[int, set[float]]:
        """For each column that is tested against sets, the values in those."""
        found: dict[int, set[float]] = defaultdict(set)
        for test in self.tests:
            if test.mode == "in":
                found[test.column].update(test.values)
        return dict(found)

    def of(self, features: Features) -> list[Feature]:
        """The scores of rows with these features."""
        return self.of_outcomes(self.outcomes(features))

    def of_outcomes(self, outcomes: Features) -> list[Feature]:
        return computed(self.scores, outcomes) if self.tests else [*self._base.tolist()]

    def outcomes(self, features: Features) -> list[Feature]:
        """Whether each of the `tests` holds."""
        sets = [test for test in self.tests if test.mode == "in"]
        others = [test for test in self.tests if test.mode != "in"]
        members = among([features[test.column] for test in sets], [test.values for test in sets])
        thresholds, inclusive = [test.values[0] for test in others], [test.mode == ">=" for test in others]
        greater = above([features[test.column] for test in others], thresholds, inclusive)
        found = dict(zip([*sets, *others], [*members, *greater], strict=True))
        holding = [test for test in self.tests if test.holds_if_missing]
        absent = missing([features[test.column] for test in holding])
        found |= zip(holding, total([found[test] for test in holding], absent), strict=True)
        return [found[test] for test in self.tests]

    def outcomes_of_tensor(self, x: Tensor) -> Tensor:
        if any(test.mode == "in" for test in self.tests):
            raise CaptureError("it tests for equality with a value that the server has computed, which cannot be exact")
        columns, modes, values, _ = zip(*self.tests, strict=True)
        return exceeds(x[:, torch.tensor(columns)], np.ravel(values), np.equal(modes, ">="))

    def scores(self, outcomes: Tensor) -> Tensor:
        counts = sparse_linear(outcomes, *self._failures, len(self._paths))
        reached = is_none(counts + constant([sum(path.values()) for path in self._paths]), max(map(len, self._paths)))
        scores: Tensor = sparse_linear(reached, *self._leaves, self.size) + constant(self._base)
        return scores


def set_bits(words: Any) -> tuple[int, ...]:
    """The members of a set of categories that is kept in words of 32 bits."""
    return tuple(np.flatnonzero(np.unpackbits(np.array(words, "<u4").view(np.uint8), bitorder="little")).tolist())


def _leaves(branches: Mapping[Any, Branch], roots: Sequence[Any]) -> Iterator[tuple[Any, dict[Test, bool]]]:
    """Each leaf that can be reached, with the outcomes on its path. Of two opposite tests, only one is used."""
    waiting: list[tuple[Any, dict[Test, bool], int]] = [(root, {}, 0) for root in reversed(roots)]
    while waiting:
        key, path, depth = waiting.pop()
        if key not in branches:
            yield key, path
            continue
        if depth > len(branches):
            raise CaptureError("its nodes form a cycle, so the file is damaged")
        test, yes, no = branches[key]
        if test.mode in _OPPOSITES:
            test, yes, no = Test(test.column, _OPPOSITES[test.mode], test.values, not test.holds_if_missing), no, yes
        for outcome, child in ((False, no), (True, yes)):
            if path.get(test, outcome) == outcome:
                waiting.append((child, {**path, test: outcome}, depth + 1))


def _entries(entries: Sequence[tuple[int, int, float]]) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, columns and values of a sparse matrix."""
    rows, columns, values = constant(entries).reshape(-1, 3).T
    return rows.long(), columns.long(), values.clone()
