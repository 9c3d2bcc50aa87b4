"""A model of a table as a function to capture, which takes the parts that encode that table."""

import math
import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringloom.client import columns as encoding
from ringloom.client.columns import LARGEST_KEY, Column, Floats, Sheet
from ringloom.client.faults import as_number, each_cell
from ringloom.compile.frontends.model.reference import StandIn
from ringloom.compile.frontends.tables.algebra import Features, refuse, require_present
from ringloom.compile.frontends.tables.features import Cell, Exact, Source
from ringloom.compile.frontends.tables.lowering import Lowered, column_of, flagged, is_open
from ringloom.compile.frontends.tables.table import Cells, Table, middle
from ringloom.support.errors import CaptureError

Change = tuple[Source, Cell]
# Cells that the calibration lacks are put together in so many rows, as their effects add up.
_COMBINED_ROWS = 128


@dataclass(frozen=True, eq=False, repr=False)
class Reading:
    """A model that has been read from the `sources`. `finish` makes its results from a tensor for each of the `ends`.

    `original` gives the model's own results on a table. `ties` says in which rows its own scores for the labels tie.
    """

    sources: Sequence[Source]
    ends: Sequence[Features]
    finish: Callable[..., Sequence[Any]]
    original: Callable[[Cells], Sequence[NDArray[Any]]]
    ties: Callable[[Cells, Sequence[Tensor]], NDArray[np.bool_]]


class TableModel(StandIn):
    """It takes the numbers, flags and keys of its `columns`. `earlier` are those of an interface to keep."""

    takes_any_rows = True

    def __init__(self, reading: Reading, table: Table, ranges: object, earlier: Sequence[Column]) -> None:
        super().__init__()
        self.reading, self.table, self.finish = reading, table, reading.finish
        for features in reading.ends:
            require_present(features)
        self._refuse_as_the_model_does()
        offered = {source: column_of(source) for source in reading.sources}
        if earlier:
            offered = {reading.sources[at]: column for at, column in zip(table.places(earlier), earlier, strict=True)}
        usual = {source: _usual(source, column, table.sheet.cells[source.place]) for source, column in offered.items()}
        self._anchors = {source: middle(x) if len(x) else source.typical_within_limits for source, x in usual.items()}
        ends = table.ranges(ranges, {source.place: x for source, x in usual.items()})
        spans = {source: np.clip(own, *source.limits) for source, own in zip(usual, ends.T, strict=True)}
        if not earlier:
            offered = {s: replace(column, filler=float(np.clip(0.0, *spans[s]))) for s, column in offered.items()}
        self.steps = Lowered(reading.ends, offered, self._anchors, is_fixed=bool(earlier))
        self.sources, self.columns = list(self.steps.columns), tuple(self.steps.columns.values())
        if not self.columns:
            raise CaptureError("its result depends on no column of the table, so there is nothing to encrypt")
        self.ranges = np.transpose([spans[source] for source in self.sources])
        self._parts = list(self.encode([x[:1] for x in table.sheet.cells], table.sheet.rows))

    def _refuse_as_the_model_does(self) -> None:
        """Asks the model itself about each missing value and unknown category that no step was read to refuse."""
        trials: list[Change] = [(each, None) for each in self.reading.sources if each.accepted([None])]
        open_ = [each for each in self.reading.sources if each.others and (each.categories or each.dtype == "category")]
        trials += [(each, self.stranger(each)) for each in open_]
        _, is_taken = self.own_results(self.with_cells([[trial] for trial in trials]))
        for source, cell in (trial for trial, taken in zip(trials, is_taken, strict=True) if not taken):
            if cell is None:
                refuse([Exact(source, {None: 1.0}, levels=(0.0,))])
            else:
                refuse([Exact(source, dict.fromkeys([None, *source.categories], 0.0), levels=(1.0,))])

    def stranger(self, source: Source) -> Any:
        """A cell that the column could hold, and that is none of its categories."""
        if source.dtype == "category":
            return "?" * (1 + max(map(len, map(str, source.categories)), default=0))
        numbers = (source.typical + step for step in range(len(source.categories) + 1))
        return next((number for number in numbers if number not in source.categories), math.pi)

    def with_cells(self, rows: Sequence[Sequence[Change]]) -> list[NDArray[Any]]:
        """Rows of the calibration, each with these cells in place of its own."""
        cells = [x[np.arange(len(rows)) % len(x)] for x in self.table.sheet.cells]
        for at in {source.place for changes in rows for source, _ in changes}:
            cells[at] = cells[at].astype(object)
        for row, changes in enumerate(rows):
            for source, cell in changes:
                cells[source.place][row] = source.blank if cell is None else cell
        return cells

    def own_results(self, cells: Cells) -> tuple[list[NDArray[Any]], NDArray[np.bool_]]:
        """The model's own results on the rows that it takes, and which those are."""
        count = len(cells[0])
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                results = list(self.reading.original(cells)) if count else []
        except MemoryError:
            raise
        except Exception:  # It is another library's code, and may raise anything.
            if count == 1:
                return [], np.zeros(1, bool)
            halves = [
                self.own_results([x[part] for x in cells]) for part in (slice(count // 2), slice(count // 2, None))
            ]
            results = [np.concatenate(each) for each in zip(*(own for own, _ in halves if own), strict=True)]
            return results, np.concatenate([taken for _, taken in halves])
        is_taken = np.ones(count, bool)
        for y in results:
            is_taken &= np.isfinite(y).reshape(count, -1).all(1) if y.dtype.kind == "f" else True
        return [y[is_taken] for y in results], is_taken

    def encode(self, cells: Cells, rows: Sequence[object] = ()) -> dict[str, Tensor]:
        """The parts that a client makes of a table. `rows` are what messages call its rows."""
        own = [cells[source.place] for source in self.sources]
        values = encoding.read(self.columns, Sheet(None, own, rows or range(len(own[0])), self.table.sheet.source))
        return {name: torch.from_numpy(x) for name, x in encoding.encode(self.columns, values).items()}

    def _decode(self, parts: Mapping[str, Tensor]) -> Cells:
        """Inverts `encode`. A column that is not sent has the cell of the calibration's first row."""
        count = len(next(iter(parts.values())))
        cells = [x[:1].repeat(count) for x in self.table.sheet.cells]
        rest = {name: iter(parts[name].numpy().T) for name in parts.keys() - {"flags"}}
        start = 0
        for source, column in zip(self.sources, self.columns, strict=True):
            usual = self.stranger(source) if column.categories or not column.is_numeric else self._anchors[source]
            x = np.full(count, usual, object)
            for name in ["numbers"] * column.plain + ["keys"] * column.compared:
                x[:] = next(rest[name])
            if column.flags:
                flags, start = parts["flags"].numpy()[:, start : start + column.flags], start + column.flags
                listed = np.array([source.blank if cell is None else cell for cell in flagged(column)], object)
                x = np.where(flags.any(1) | (not is_open(column)), listed[flags.argmax(1)], x)
            cells[source.place] = x
        return cells

    def tensors(self, *inputs: Tensor) -> list[Tensor]:
        """The ends of the reading."""
        ends: list[Tensor] = self.steps(dict(zip(self._parts, inputs, strict=True)))
        return ends

    def forward(self, *inputs: Tensor) -> Any:
        return self._results(self.finish(*self.tensors(*inputs)))

    def original(self, *inputs: Tensor) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return self.as_tensors(self.reading.original(self._decode(dict(zip(self._parts, inputs, strict=True)))))

    def _lacking(self, parts: Mapping[str, Tensor]) -> list[list[Change]]:
        """Changes that make rows with the categories, markers and missing values that these parts have none of."""
        own = self.steps.columns
        flags = [(source, cell) for source, column in own.items() for cell in flagged(column)]
        unseen = [flags[at] for at in np.flatnonzero(~parts["flags"].numpy().any(0))] if flags else []
        unseen += [(s, self.stranger(s)) for s, c in own.items() if c.others and not (c.plain or c.compared)]
        by_column = defaultdict(list)
        for source, cell in unseen:
            # A value that is only compared takes a branch, as any other does.
            if own[source].plain or own[source].categories:
                by_column[source].append((source, cell))
        draws = random.Random(0)
        combined = [
            [draws.choice(changes) for changes in by_column.values() if draws.random() < 0.5]
            for _ in range(_COMBINED_ROWS if by_column else 0)
        ]
        return [[change] for change in unseen] + combined

    def options(self) -> dict[str, Any]:
        """The `example`, `calibration` and `ranges` of the parts.

        The calibration gains rows with the flags that none of its own sets, so that the plan holds for those too.
        """
        parts = self.encode(self.table.sheet.cells, self.table.sheet.rows)
        if lacking := self._lacking(parts):
            added = self.with_cells(lacking)
            if (is_taken := self.own_results(added)[1]).any():
                more = self.encode([x[is_taken] for x in added])
                parts = {name: torch.cat([x, more[name]]) for name, x in parts.items()}
        is_plain, has_flags = np.transpose([(column.plain, column.flags > 0) for column in self.columns])
        (low, high), fillers = self.ranges, [column.filler for column in self.columns]
        numbers = np.where(has_flags, [np.minimum(low, fillers), np.maximum(high, fillers)], self.ranges)[:, is_plain]
        ends = {"numbers": tuple(numbers), "flags": (0, 1), "keys": (-LARGEST_KEY, LARGEST_KEY)}
        return {
            "example": tuple(x.new_zeros(self.table.rows, x.shape[1]) for x in parts.values()),
            "calibration": tuple(parts.values()) if len(parts) > 1 else next(iter(parts.values())),
            "ranges": {position: ends[name] for position, name in enumerate(parts)},
        }


def _usual(source: Source, column: Column, cells: NDArray[Any]) -> Floats:
    """The calibration's numbers in a column, apart from those that have flags."""
    if source.dtype in ("category", "bool"):
        return np.zeros(0)
    x = each_cell(lambda cell: as_number(cell, math.nan), cells)
    low, high = source.limits
    return np.asarray(
        x[(x >= low) & (x <= high) & ~np.isin(x, [c for c in column.categories if not isinstance(c, str)])]
    )
