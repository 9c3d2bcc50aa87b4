"""The *front* of a model of tables: its first steps, each of whose results depends on one column.

Imputers, scalers, encoders and bins are all of this kind, so none needs a rule. The front is run in the clear, by its
own library, to learn what it does: a table for a category, and for a number a line or a staircase. A tree's test of a
result becomes a staircase in the raw column too, whose edges bisection finds to the last bit.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringloom.ckks.digits import from_ordinals, ordinals
from ringloom.client.columns import LARGEST_KEY, Column, Floats
from ringloom.compile.frontends.model.rules.tables import exceeds_exactly, sparse_linear
from ringloom.compile.frontends.onnx.operators.table import constant
from ringloom.compile.frontends.onnx.trees import Test
from ringloom.errors import CaptureError

Function = Callable[[Floats], Sequence[np.ndarray]]
"""From a table to several arrays, each with a row for each of its rows."""
# A column is probed at so many evenly spaced values, and at up to so many of the calibration's.
_GRID = 129
_MOST_SEEN = 512
# The rows that are made up from the calibration's quantiles. Probes vary one column of the first.
_BASES = 3
# A result counts as a line if it is this close to one, as a share of its size. Converters round to float32.
_STRAIGHT = 2e-6
# A staircase has at most this many steps between two probes.
_MOST_STEPS = 16


class Mixed(CaptureError):
    """The steps that were taken for a front mix columns, or are neither lines nor staircases."""


class _Sum(NamedTuple):
    """constant + Σ factor · term. A term is ("plain", column, 0), ("flag", column, number) or ("key", column, edge)."""

    constant: float
    terms: dict[tuple[str, int, float], float]


class Front:
    """Learns what `function` does to each column of a table, by running it on probes.

    `ranges` has the lowest and the highest value that each column accepts as a number.
    """

    def __init__(self, function: Function, columns: Sequence[Column], table: Floats, ranges: Floats) -> None:
        self._function = function
        self._columns = list(columns)
        self._ranges = ranges
        seen = [np.unique(x[~np.isnan(x)]) for x in table.T]
        bases = np.array(
            [[each[len(each) * k // _BASES] if len(each) else np.nan for each in seen] for k in range(_BASES)]
        )
        self._base = bases[0]
        self._sums: dict[tuple[int, tuple[Test, ...] | None], list[_Sum]] = {}
        results = function(bases)
        if any(np.shape(y)[:1] != (_BASES,) or np.asarray(y).dtype.kind not in "biuf" for y in results):
            raise Mixed("the first steps give strings, or no row for each row")
        self._forms = [(y.shape[1:], torch.from_numpy(np.zeros(0, y.dtype)).dtype) for y in results]
        self._starts = np.cumsum([0, *(math.prod(shape) for shape, _ in self._forms)])
        self._fixed = self._run(bases)[0]
        self._sources = np.full(self._starts[-1], -1)  # the column that each result depends on, or −1 for none
        self.categorical: list[int] = []
        """The columns of numbers that turn out to be categories."""
        self._probes: list[tuple[Floats, Floats]] = []
        for at, values in enumerate(seen):
            x, y = self._probe(at, values)
            moved = ~np.all((y == self._fixed) | (np.isnan(y) & np.isnan(self._fixed)), 0)
            if (self._sources[moved] >= 0).any():
                raise Mixed("a result of the first steps depends on several columns")
            self._sources[moved] = at
            self._probes.append((x, y))
        self._check(np.concatenate([bases, table[:: len(table) // _MOST_SEEN + 1]]))

    def _run(self, table: Floats) -> Floats:
        return np.concatenate([np.reshape(y, (len(table), -1)) for y in self._function(table)], 1, dtype=np.float64)

    def _vary(self, columns: Any, x: Floats) -> Floats:
        """The results with one column of each row set to x."""
        table = np.tile(self._base, (len(x), 1))
        table[np.arange(len(x)), columns] = x
        is_whole = [column.dtype == "int64" for column in self._columns]
        return self._run(np.where(is_whole, table.round(), table))

    def _probe(self, at: int, seen: Floats) -> tuple[Floats, Floats]:
        """Values of a column in order, with NaN last if it may be missing; and the results on them."""
        column, (low, high) = self._columns[at], self._ranges[:, at]
        near = np.concatenate([np.linspace(low, high, _GRID), seen[:: len(seen) // _MOST_SEEN + 1], [0.0, -1.0]])
        far = np.geomspace(1 / LARGEST_KEY, LARGEST_KEY, 31)
        tries: list[Any] = (
            [np.arange(len(column.categories))] if column.categories else [[*near, *far, *-far], near, seen]
        )
        for number, values in enumerate(tries):
            dtype = "float64" if column.categories else column.dtype
            x = np.unique(np.round(values) if dtype == "int64" else np.asarray(values, dtype))
            x = np.append(x, [np.nan] * column.missing).astype(np.float64)
            try:
                y = self._vary(at, x)
            except Exception as error:  # It is another library's code, and may raise anything.
                if number == len(tries) - 1:
                    raise Mixed(f"the first steps fail on column {column.name or at!r}: {error}") from error
            else:
                if values is seen:
                    # The front refuses all other values, as an encoder does with a category that it does not know.
                    self.categorical.append(at)
                return x, y
        raise AssertionError

    def _check(self, table: Floats) -> None:
        """Raises `Mixed` unless whole rows give the same results as their columns do one at a time."""
        together = self._run(table)
        for at in range(-1, len(self._columns)):
            if (own := self._sources == at).any():
                apart = self._vary(at, table[:, at])[:, own] if at >= 0 else self._fixed[own]
                if not np.allclose(together[:, own], apart, _STRAIGHT, 0, equal_nan=True):
                    raise Mixed("a result of the first steps depends on several columns")

    def _describe(self, results: Sequence[int], tests: Sequence[Test] | None) -> list[_Sum]:
        """Writes each of these results as a `_Sum`. With `tests`, it writes the outcome of each one's test instead."""

        def seen(item: int, y: Floats) -> Floats:
            return y if tests is None else tests[item].holds(y).astype(np.float64)

        sums, stairs = [], []
        for item, result in enumerate(results):
            if (at := int(self._sources[result])) < 0:
                sums.append(_Sum(seen(item, self._fixed[result, None])[0], {}))
                continue
            column, (x, y) = self._columns[at], self._probes[at]
            y, absent = seen(item, y[:, result]), 0
            if column.missing:
                x, y, absent = x[:-1], y[:-1], y[-1]
            inside = (x >= self._ranges[0, at]) & (x <= self._ranges[1, at])
            if column.categories:
                usual = np.median(y)
                sums.append(_Sum(usual, {("flag", at, code): each - usual for code, each in enumerate(y)}))
            elif tests is None and (line := _line(x[inside], y[inside])) is not None:
                sums.append(_Sum(line[1], {("plain", at, 0): line[0]}))
            else:
                sums.append(_Sum(y[0], {}))
                changes = np.flatnonzero(y[:-1] != y[1:])
                if tests is None and (len(changes) > len(x) // 2 or not np.isfinite(y).all()):
                    raise Mixed(f"the first steps are neither a line nor a staircase in column {column.name or at!r}")
                stairs += [(item, x[k], x[k + 1], y[k], y[k + 1]) for k in changes]
            if column.missing:
                sums[-1].terms["flag", at, len(column.categories)] = absent - sums[-1].constant

        def at_points(items: np.ndarray, points: np.ndarray) -> Floats:
            chosen = np.asarray(results)[items]
            y = self._vary(self._sources[chosen], from_ordinals(points))[np.arange(len(items)), chosen]
            return y if tests is None else np.array([seen(*pair)[0] for pair in zip(items, y[:, None], strict=True)])

        for item, edge, rise in _edges(stairs, at_points):
            at = int(self._sources[results[item]])
            edge = np.round(edge) + 0.5 if self._columns[at].dtype == "int64" else edge
            sums[item].terms["key", at, edge] = rise
        if not all(math.isfinite(number) for each in sums for number in (each.constant, *each.terms.values())):
            raise Mixed("the first steps pass on a missing value")
        return [each._replace(terms={term: factor for term, factor in each.terms.items() if factor}) for each in sums]

    def describe(self, number: int, tests: tuple[Test, ...] | None) -> list[_Sum]:
        """The sums for the array of results with this `number`. What has been described so far decides `columns`."""
        if (number, tests) not in self._sums:
            start, stop = self._starts[number : number + 2]
            results = range(start, stop) if tests is None else [start + test.column for test in tests]
            self._sums[number, tests] = self._describe(results, tests)
        return self._sums[number, tests]

    @property
    def terms(self) -> set[tuple[str, int, float]]:
        return {term for sums in self._sums.values() for each in sums for term in each.terms}

    @property
    def columns(self) -> tuple[Column, ...]:
        used = {term[:2] for term in self.terms}
        own = enumerate(self._columns)
        return tuple(replace(c, plain=("plain", at) in used, compared=("key", at) in used) for at, c in own)

    def values(self, parts: dict[str, Tensor] | None, columns: Sequence[Column], rows: int) -> list["Columns"]:
        """The results on the encoded `parts` of a table. Without those they are zeros, and only note what is needed."""
        return [Columns(self, number, parts, columns, rows, *form) for number, form in enumerate(self._forms)]


def _line(x: Floats, y: Floats) -> tuple[float, float] | None:
    """The slope and offset of the line through these points, if there is one and it is not level."""
    slope = (y[-1] - y[0]) / (x[-1] - x[0])
    offset = y[0] - slope * x[0]
    return (slope, offset) if np.abs(y - slope * x - offset).max() <= _STRAIGHT * np.abs(y).max() and slope else None


def _edges(stairs: Sequence[tuple[Any, ...]], at_points: Callable[..., Floats]) -> list[tuple[int, float, float]]:
    """Finds the steps of staircases by bisection on the bits of a float.

    An entry of `stairs` is (item, x1, x2, y1, y2), where y1 ≠ y2. Each step between x1 and x2 is returned as (item, the
    last x before the step, its rise).
    """
    found: list[tuple[int, float, float]] = []
    items, starts, ends, before, last = np.reshape(stairs, (-1, 5)).T
    items = items.astype(int)
    low = ordinals(starts, 64)
    ends = ordinals(ends, 64)
    for _ in range(_MOST_STEPS):
        if not len(items):
            return found
        high, after = ends.copy(), last.copy()
        while len(open_ := np.flatnonzero(high - low > 1)):
            middle = low[open_] + (high - low)[open_] // np.uint64(2)
            same = (y := at_points(items[open_], middle)) == before[open_]
            low[open_[same]], high[open_[~same]], after[open_[~same]] = middle[same], middle[~same], y[~same]
        found += zip(items.tolist(), from_ordinals(low).tolist(), (after - before).tolist(), strict=True)
        more = after != last
        items, low, ends, before, last = items[more], high[more], ends[more], after[more], last[more]
    raise Mixed("the first steps are neither lines nor staircases")


@dataclass(frozen=True, eq=False)
class Columns:
    """One array of a front's results, for a node to take as values or to test."""

    front: Front
    number: int
    parts: dict[str, Tensor] | None
    columns: Sequence[Column]
    rows: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def values(self) -> Tensor:
        values = self._total(self.front.describe(self.number, None)).reshape(self.rows, *self.shape)
        return values.to(self.dtype) if self.dtype.is_floating_point else values

    def outcomes(self, tests: tuple[Test, ...]) -> Tensor:
        return self._total(self.front.describe(self.number, tests))

    def _total(self, sums: Sequence[_Sum]) -> Tensor:
        if self.parts is None:
            return torch.zeros(self.rows, len(sums), dtype=torch.float64)
        entries: dict[str, list[tuple[int, tuple[int, float], float]]] = defaultdict(list)
        for row, each in enumerate(sums):
            for (kind, at, detail), factor in each.terms.items():
                if kind != "flag" or detail < self.columns[at].flags:
                    entries[kind].append((row, (at, detail), factor))
        total = constant([each.constant for each in sums]).expand(self.rows, -1)
        for kind, own in entries.items():
            rows, terms, factors = zip(*own, strict=True)
            x, places = self._terms(kind, terms)
            total = sparse_linear(x, torch.tensor(rows), torch.tensor(places), constant(factors), len(sums)) + total
        return total

    def _terms(self, kind: str, terms: Sequence[tuple[int, float]]) -> tuple[Tensor, list[int]]:
        """The tensor that holds these terms, and the place of each."""
        assert self.parts is not None
        widths = [{"plain": c.plain, "flag": c.flags, "key": c.compared}[kind] for c in self.columns]
        starts = np.cumsum([0, *widths]).tolist()
        if kind != "key":
            return self.parts["numbers" if kind == "plain" else "flags"], [starts[at] + int(k) for at, k in terms]
        # The digits of a float32 suffice if every edge lies where rounding to float32 goes from one value to the next.
        keys = [(edge, self.columns[at].dtype == "int64") for each, at, edge in self.front.terms if each == "key"]
        edges = np.array([edge for edge, is_whole in keys if not is_whole])
        suits_floats = (edges.astype("f4") < np.nextafter(edges, np.inf).astype("f4")).all()
        is_short = suits_floats and all(abs(edge) < 2**23 for edge, is_whole in keys if is_whole)
        distinct = {term: place for place, term in enumerate(sorted(set(terms)))}
        bounds = np.array([edge for _, edge in distinct], "f4" if is_short else "f8")
        columns = torch.tensor([starts[at] for at, _ in distinct])
        outcomes = exceeds_exactly(self.parts["keys"], columns, constant(bounds), 8 * bounds.itemsize)
        return outcomes, [distinct[term] for term in terms]
