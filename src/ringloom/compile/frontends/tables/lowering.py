"""From features to tensor code, and to the columns that a client has to send for it.

A feature is a sum of *terms*: numbers, flags, tests of keys, and the results of operations. A function of a column is
computed on a typical number wherever one of the column's flags is set, and that flag's factor makes up the difference.
"""

import heapq
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ringloom.ckks.digits import FLOAT32_WHOLE, FLOAT64_WHOLE, down_to_float32
from ringloom.client.columns import LARGEST_KEY, Column
from ringloom.compile.frontends.model.rules.tables import exceeds_exactly, sparse_linear
from ringloom.compile.frontends.tables.algebra import Features, constant, require_numbers
from ringloom.compile.frontends.tables.features import (
    Cell,
    Exact,
    Feature,
    Mixed,
    Operation,
    Source,
    are_same,
    usual_values,
    values_at,
)
from ringloom.support.errors import PlanningError

Term = tuple[Any, Any]
"""("numbers", source), ("flags", (source, cell)), ("keys", (source, edge)), or (operation, item)."""
Sum = dict[Term, float]
_ONE: Term = ("one", None)


def column_of(source: Source) -> Column:
    """What the model accepts in a column. Which parts of it are sent is not known yet."""
    categories = tuple(source.accepted(source.categories))
    is_limited = source.others and source.limits != (-LARGEST_KEY, LARGEST_KEY)
    return Column(
        source.name,
        source.dtype,
        categories,
        missing=bool(source.accepted([None])),
        plain=False,
        others=source.others and (bool(categories) or source.dtype == "category"),
        limits=source.limits if is_limited else (),
    )


def is_open(column: Column) -> bool:
    """Whether it accepts other cells than those that have flags."""
    return column.others or not column.categories


def flagged(column: Column) -> list[Cell]:
    return [*column.categories, *[None] * column.missing]


class _Work(nn.Module):
    """A module for each operation, so that reports and errors name its step."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *operands: Tensor) -> Any:
        return self.function(*operands).double()


class Lowered(nn.Module):
    """Gives a float64 tensor for each list of features, from the parts that encode the `columns`.

    `offered` has the columns that may be used, and the `anchors` a typical number of each. The `columns` are those that
    are needed, with just the parts that are; or if the offer `is_fixed` by an interface, all of them as they are.
    """

    def __init__(
        self,
        ends: Sequence[Features],
        offered: Mapping[Source, Column],
        anchors: Mapping[Source, float],
        is_fixed: bool,
    ) -> None:
        super().__init__()
        self._offered, self._anchors = offered, anchors
        self._flagged = {source: dict.fromkeys(flagged(column)) for source, column in offered.items()}
        self._applied: dict[Term, Exact | Mixed] = {}
        self._used: dict[Any, dict[Any, None]] = defaultdict(dict)
        self._waiting: list[tuple[int, Operation]] = []
        sums = [self._sums(features) for features in ends]
        operations = []
        while self._waiting:
            operation = heapq.heappop(self._waiting)[1]
            operations.append((operation, *self._operands(operation)))
        self.edges: dict[Source, list[float]] = defaultdict(list)
        for source, edge in sorted(self._used["keys"], key=lambda key: (key[0].place, key[1])):
            self.edges[source].append(edge)
        self.columns = self._fitted() if is_fixed else self._needed()
        self._places = self._places_of_terms()
        self._operations: list[tuple[Operation, str, list[Any]]] = []
        for operation, function, operands in reversed(operations):
            name = re.sub(r"\W", "_", operation.step)
            name += f"_{len(self._operations)}" if hasattr(self, name) else ""
            self.add_module(name, _Work(function))
            self._operations.append((operation, name, list(map(self._matrices, operands))))
        self._ends = list(map(self._matrices, sums))

    def _operands(self, operation: Operation) -> tuple[Any, list[list[Sum]]]:
        """An operation's function and operands. One that works item by item does so only on the items that are used."""
        if operation.exact is None:
            return operation.smooth, [self._sums(features) for features in operation.operands]
        assert operation.smooth is not None
        items = sorted(self._used[operation])
        results = [self._applied[operation, item] for item in items]
        rows = [y.operands + y.aids if isinstance(y, Exact) else y.operands for y in results]
        anchored = [isinstance(y, Exact) for y in results]
        return partial(operation.smooth, np.array(items)), [self._sums(x, anchored) for x in zip(*rows, strict=True)]

    def _sums(self, features: Features, anchored: Sequence[bool] = ()) -> list[Sum]:
        """An `anchored` feature has the value at the anchor wherever a flag of its column is set."""
        sums = self._sums_of(features, anchored or [False] * len(features))
        for block, key in (term for each in sums for term in each):
            if isinstance(block, Operation) and block not in self._used:
                heapq.heappush(self._waiting, (-block.serial, block))
            self._used[block][key] = None
        return sums

    def _sums_of(self, features: Features, anchored: Sequence[bool]) -> list[Sum]:
        for feature in features:
            require_numbers(feature)
        sums: list[Sum] = [{} if isinstance(x, Exact | Mixed) else {_ONE: _finite(x)} for x in features]
        exact = {at: x for at, x in enumerate(features) if isinstance(x, Exact)}
        for at, each in zip(exact, self._of_exact(list(exact.values()), [anchored[at] for at in exact]), strict=True):
            sums[at] = each
        mixed = {at: x for at, x in enumerate(features) if isinstance(x, Mixed)}
        lines = {at: x for at, x in mixed.items() if x.operation.smooth is None}
        inner = self._sums_of([x.operands[0] for x in lines.values()], [False] * len(lines)) if lines else []
        for (at, x), each in zip(lines.items(), inner, strict=True):
            sums[at] = _on_line(x, each)
        for at in mixed.keys() - lines.keys():
            sums[at] = self._result(mixed[at])
        return [{term: factor for term, factor in each.items() if factor} for each in sums]

    def _result(self, feature: Exact | Mixed) -> Sum:
        self._applied[feature.operation, feature.item] = feature
        return {(feature.operation, feature.item): 1.0}

    def _of_exact(self, features: Sequence[Exact], anchored: Sequence[bool]) -> list[Sum]:
        cells = list(map(self._cells, features, anchored))
        typical = usual_values(features, [[self._anchors[x.source]] for x in features])
        values = values_at(features, cells)
        sums = []
        for x, is_anchored, own, found, (anchor,) in zip(features, anchored, cells, values, typical, strict=True):
            is_listed = self._is_listed(x)
            total = {} if is_listed else self._usual(x)
            for cell, value in zip(own, found, strict=True):
                given = (x.levels[0] if cell is None else x.usual_level(cell)) if x.levels else anchor
                wanted = _finite(anchor) if is_anchored else _finite(value, _finite(anchor))
                term = ("flags", (x.source, cell))
                total[term] = total.get(term, 0.0) + wanted - (0.0 if is_listed else _finite(given))
            sums.append(total)
        return sums

    def _is_listed(self, x: Exact) -> bool:
        """Whether the feature takes a factor for every flag and nothing else, as its column has no other cells."""
        return not is_open(self._column(x.source)) and (len(x.levels) != 1)

    def _column(self, source: Source) -> Column:
        if source not in self._offered:
            raise _unfit(source)
        return self._offered[source]

    def _cells(self, x: Exact, is_anchored: bool) -> list[Cell]:
        """The flagged cells on which a feature may differ from its usual terms."""
        column, flags = self._column(x.source), self._flagged[x.source]
        if is_open(column) and (lost := x.source.accepted(cell for cell in x.specials if cell not in flags)):
            lost = [cell for cell in lost if cell is not None]
            if not all(map(are_same, usual_values([x], [lost])[0], map(x.specials.__getitem__, lost))):
                raise _unfit(x.source)
        if self._is_listed(x) or (is_anchored and x.edges) or not (x.levels or is_anchored):
            return list(flags)
        return [] if is_anchored else [cell for cell in x.specials if cell in flags]

    def _usual(self, x: Feature) -> Sum:
        """The terms of an exact feature where no flag is set."""
        assert isinstance(x, Exact)
        if x.levels:
            levels = list(map(_finite, x.levels))
            rises = zip(x.edges, pairwise(levels), strict=True)
            return {_ONE: levels[0]} | {("keys", (x.source, edge)): high - low for edge, (low, high) in rises}
        if x.operation is None:
            rise = self._anchors[x.source] - self._offered[x.source].filler
            return {("numbers", x.source): 1.0} | {("flags", (x.source, c)): rise for c in self._flagged[x.source]}
        return _on_line(x, self._usual(x.operands[0])) if x.operation.line else self._result(x)

    def _needed(self) -> dict[Source, Column]:
        read = {*self._used["numbers"], *self.edges, *(source for source, _ in self._used["flags"])}
        columns = {}
        for source in sorted(read, key=lambda source: source.place):
            column, plain = self._offered[source], source in self._used["numbers"]
            column = replace(column, plain=plain, compared=source in self.edges, filler=column.filler if plain else 0.0)
            is_large = any(isinstance(each, int) and abs(each) > FLOAT64_WHOLE for each in column.categories)
            if column.dtype == "float32" and not all(map(_suits_float32, self.edges.get(source, ()))):
                column = replace(column, dtype="float64")
            elif is_large and not (column.plain or column.compared):
                column = replace(column, dtype="category", limits=())
            is_partial = len(read) < len(self._offered)
            columns[source] = replace(column, place=(source.place, len(self._offered)) if is_partial else ())
        return columns

    def _fitted(self) -> dict[Source, Column]:
        for source, column in self._offered.items():
            own = column_of(source)
            low, high = column.limits or (-LARGEST_KEY, LARGEST_KEY)
            is_wider = is_open(column) and (not source.others or low < source.limits[0] or high > source.limits[1])
            if (
                is_wider
                or (column.missing and not own.missing)
                or len(source.accepted(column.categories)) < len(column.categories)
                or column.flags < len(flagged(column))
                or (source in self._used["numbers"] and not column.plain)
                or (source in self.edges and not column.compared)
            ):
                raise _unfit(source)
        return dict(self._offered)

    def _places_of_terms(self) -> dict[Any, dict[Any, int]]:
        """Where each term stands in its block."""
        own = self.columns.items()
        blocks = {block: sorted(items) for block, items in self._used.items() if isinstance(block, Operation)}
        listed: dict[Any, Sequence[Any]] = {
            **{block: items if block.exact else range(items[-1] + 1) for block, items in blocks.items()},
            "numbers": [source for source, column in own if column.plain],
            "flags": [(source, cell) for source, column in own for cell in flagged(column)],
            "keys": [(source, edge) for source in self.columns for edge in self.edges.get(source, ())],
        }
        return {block: {key: at for at, key in enumerate(keys)} for block, keys in listed.items()}

    def _matrices(self, sums: Sequence[Sum]) -> tuple[Tensor, dict[Any, tuple[Tensor, ...]]]:
        """The constants of the sums, and for each block the rows, columns and values of a sparse matrix."""
        entries = defaultdict(list)
        for row, each in enumerate(sums):
            for (block, key), factor in each.items():
                if block != "one":
                    entries[block].append((row, self._places[block][key], factor))
        matrices = {block: constant(own).T.contiguous() for block, own in entries.items()}
        constants = constant([each.get(_ONE, 0.0) for each in sums])
        return constants, {block: (x[0].long(), x[1].long(), x[2].clone()) for block, x in matrices.items()}

    def _tests(self, keys: Tensor) -> Tensor:
        """Whether each key is above each of its edges."""
        compared = list(accumulate((column.compared for column in self.columns.values()), initial=0))
        own = [(at, c, self.edges.get(s, ())) for at, (s, c) in zip(compared, self.columns.items(), strict=False)]
        edges = np.array([edge for _, _, each in own for edge in each])
        is_short = all(
            column.dtype == "float32"
            or (abs(edge) < FLOAT32_WHOLE if column.dtype == "int64" else _suits_float32(edge))
            for _, column, each in own
            for edge in each
        )
        if is_short:
            edges = down_to_float32(edges)
        places = torch.tensor([at for at, _, each in own for _ in each])
        tests: Tensor = exceeds_exactly(keys, places, constant(edges), 32 if is_short else 64)
        return tests

    def forward(self, parts: Mapping[str, Tensor]) -> list[Tensor]:
        blocks: dict[Any, Tensor] = {**parts, **({"keys": self._tests(parts["keys"])} if self.edges else {})}
        rows = len(next(iter(parts.values())))

        def tensor(constants: Tensor, matrices: Mapping[Any, tuple[Tensor, ...]]) -> Tensor:
            total = constants.expand(rows, -1)
            for block, entries in matrices.items():
                total = sparse_linear(blocks[block], *entries, len(constants)) + total
            return total

        for operation, name, operands in self._operations:
            blocks[operation] = getattr(self, name)(*(tensor(*each) for each in operands))
        return [tensor(*each) for each in self._ends]


def _finite(value: Any, substitute: float = 0.0) -> float:
    """No sum can hold a missing value, and none needs to: a later step fills it in, or the client refuses the row."""
    return float(value) if math.isfinite(value) else substitute


def _on_line(feature: Exact | Mixed, inner: Sum) -> Sum:
    assert feature.operation is not None and feature.operation.line is not None
    slope, offset = (float(each[feature.item]) for each in feature.operation.line)
    return {term: slope * factor for term, factor in inner.items()} | {_ONE: slope * inner.get(_ONE, 0.0) + offset}


def _suits_float32(edge: float) -> bool:
    """Whether rounding to float32 keeps every number on its side of the edge, which halves the digits."""
    return bool(np.float32(edge) < np.float32(math.nextafter(edge, math.inf)))


def _unfit(source: Source) -> PlanningError:
    return PlanningError(
        f"The interface does not send {source} as this model needs it, or accepts values there that the model does "
        "not. Build without interface= and make new keys."
    )
