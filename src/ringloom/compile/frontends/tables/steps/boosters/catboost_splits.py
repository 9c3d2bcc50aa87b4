"""The outcomes of CatBoost's splits: on numbers, on single categories, and on statistics of the target (CTRs).

A statistic is kept in a table, under a hash of the categories and conditions that it combines. The names that are known
are hashed in every combination to find what the entries stand for.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringloom.compile.frontends.tables.algebra import Features, above, as_float32, look_up, missing, total
from ringloom.compile.frontends.tables.features import Feature
from ringloom.compile.frontends.tables.forests import Branch, Forest, Test
from ringloom.compile.frontends.tables.steps.boosters.inputs import refuse_others
from ringloom.support.errors import CaptureError

Json = dict[str, Any]
_MULTIPLIER = np.uint64(0x4906BA494954CB65)
_EMPTY = 2**64 - 1
_MOST_COMBINATIONS = 2**24


class Splits:
    """`hashes` has those of the known names, for each of the `features` that holds categories."""

    def __init__(self, dump: Json, features: Features, hashes: Mapping[int, Mapping[Any, int]]) -> None:
        self._info, self._tables = dump["features_info"], dump.get("ctr_data", {})
        self._features, self._hashes = features, hashes
        self._numbers, self._categories = (
            {each["feature_index"]: each for each in self._info.get(kind, ())}
            for kind in ("float_features", "categorical_features")
        )
        self._incomplete: set[int] = set()  # the columns of which the model knows a category that has no name here

    def outcomes(self, splits: Sequence[int]) -> list[Feature]:
        """The splits are numbered in this order: borders of numbers, single categories, borders of statistics."""
        borders = [(each, border) for each in self._numbers.values() for border in each["borders"] or ()]
        found = self._above(borders)
        found += [self._equals(each, value) for each in self._categories.values() for value in each.get("values", ())]
        found += self._of_statistics()
        for at, names in self._hashes.items():
            if at in self._incomplete:
                refuse_others(self._features[at], list(names))
        return [found[split] for split in splits]

    def _above(self, borders: Sequence[tuple[Json, float]]) -> list[Feature]:
        places = list({number["flat_feature_index"] for number, _ in borders})
        rounded = dict(zip(places, as_float32([self._features[at] for at in places]), strict=True))
        features = [rounded[number["flat_feature_index"]] for number, _ in borders]
        is_high = [number["nan_value_treatment"] == "AsTrue" for number, _ in borders]
        absent = missing([each if holds else 0.0 for each, holds in zip(features, is_high, strict=True)])
        return total(above(features, np.array([border for _, border in borders], np.float32)), absent)

    def _equals(self, category: Json, value: int) -> Feature:
        at = category["flat_feature_index"]
        entries = {name: float(own == value) for name, own in self._hashes[at].items()}
        if not any(entries.values()):
            self._incomplete.add(at)
        outcome: Feature = look_up(self._features[at], entries, 0.0, 0.0)
        return outcome

    def _of_statistics(self) -> list[Feature]:
        """That of one column is looked up. Those of several are a forest, which has a leaf for each entry."""
        outcomes: list[Feature | None] = []
        conditions: dict[Any, Feature] = {}
        weights: dict[Any, dict[int, float]] = defaultdict(dict)
        size = 0
        for statistic in self._info.get("ctrs", ()):
            elements, table = statistic["elements"], self._tables[statistic["identifier"]]
            choices, counts = self._entries(elements, table)
            borders = np.array(statistic["borders"], np.float32)
            *known, usual = (_values(statistic, table, counts)[:, None] > borders).astype(float)
            if len(elements) == 1:
                feature = self._features[self._place(elements[0])]
                for at, other in enumerate(usual.tolist()):
                    entries = {name: float(row[at]) for (name,), row in zip(choices, known, strict=True)}
                    outcomes.append(look_up(feature, entries, other, other))
                continue
            weights[()] |= dict(enumerate(usual.tolist(), size))
            for choice, row in zip(choices, known, strict=True):
                if (row != usual).any():
                    path = tuple(self._condition(*pair, conditions) for pair in zip(elements, choice, strict=True))
                    weights[path] |= dict(enumerate((row - usual).tolist(), size))
            outcomes += [None] * len(borders)
            size += len(borders)
        combined = iter(_conjunctions(weights, list(conditions), size).of(list(conditions.values())) if size else ())
        return [next(combined) if each is None else each for each in outcomes]

    def _place(self, element: Json) -> int:
        return int(self._categories[element["cat_feature_index"]]["flat_feature_index"])

    def _entries(self, elements: Sequence[Json], table: Json) -> tuple[list[tuple[Any, ...]], NDArray[np.float64]]:
        """For each entry that the known names reach, a name or an outcome for each element; and its counts."""
        named = {at: self._place(each) for at, each in enumerate(elements) if _is_named(each)}
        options = [self._hashes[named[at]] if at in named else {False: 0, True: 1} for at in range(len(elements))]
        if math.prod(map(len, options)) > _MOST_COMBINATIONS:
            raise CaptureError("it combines columns of too many categories. Fit it with max_ctr_complexity=1")
        keys = np.zeros((), np.uint64)
        for own in options:
            keys = _MULTIPLIER * (keys[..., None] + _MULTIPLIER * np.array(list(own.values())).astype(np.uint64))
        flat, stride = table["hash_map"], table["hash_stride"]
        rows = {int(flat[at]): flat[at + 1 : at + stride] for at in range(0, len(flat), stride)}
        rows.pop(_EMPTY, None)
        places = np.argwhere(np.isin(keys, np.array(list(rows), np.uint64)))
        reached = keys[tuple(places.T)].tolist()
        if len(set(reached)) < len(rows):
            self._incomplete.update(named.values())
        labels = list(map(list, options))
        choices = [tuple(own[at] for own, at in zip(labels, place, strict=True)) for place in places.tolist()]
        return choices, np.reshape([rows[key] for key in reached], (-1, stride - 1))

    def _condition(self, element: Json, choice: Any, known: dict[Any, Feature]) -> tuple[Any, bool]:
        """The key of a feature among the `known` ones, and the outcome that it has for this choice."""
        key = (*element.values(), choice if _is_named(element) else None)
        if key not in known:
            if _is_named(element):
                at = self._place(element)
                known[key] = look_up(self._features[at], {choice: 1.0}, 0.0, 0.0)
            elif "border" in element:
                (known[key],) = self._above([(self._numbers[element["float_feature_index"]], element["border"])])
            else:
                known[key] = self._equals(self._categories[element["cat_feature_index"]], element["value"])
        return key, _is_named(element) or choice


def _is_named(element: Json) -> bool:
    return bool(element["combination_element"] == "cat_feature_value")


def _values(statistic: Json, table: Json, counts: NDArray[np.float64]) -> NDArray[np.float32]:
    """((part + prior) / (whole + prior's weight) + shift) · scale, for each entry and last for an absent one."""
    counts, kind, at = np.pad(counts, [(0, 1), (0, 0)]), statistic["ctr_type"], statistic["target_border_idx"]
    if kind in ("Borders", "Buckets"):
        part, whole = counts[:, at + 1 :].sum(1) if kind == "Borders" else counts[:, at], counts.sum(1)
    elif kind in ("Counter", "FeatureFreq"):
        part, whole = counts[:, 0], table["counter_denominator"]
    else:
        part, whole = counts.T
    prior, weight, shift, scale = (
        np.float32(statistic[name]) for name in ("prior_numerator", "prior_denomerator", "shift", "scale")
    )
    return np.asarray(((np.float32(part) + prior) / (np.float32(whole) + weight) + shift) * scale)


def _conjunctions(weights: Mapping[Any, Mapping[int, float]], keys: Sequence[Any], size: int) -> Forest:
    """It adds the weights of each path whose conditions all have their outcomes."""
    columns = {key: at for at, key in enumerate(keys)}
    branches: dict[Any, Branch] = {
        (path, at): (Test(columns[key], ">" if holds else "<=", (0.5,), not holds), (path, at + 1), None)
        for path in weights
        for at, (key, holds) in enumerate(path)
    }
    leaves: dict[Any, Mapping[int, float]] = {(path, len(path)): own for path, own in weights.items()}
    return Forest(branches, [(path, 0) for path in weights], leaves | {None: {}}, size)
