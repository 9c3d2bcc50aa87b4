"""The table that is given as the example, with the rows of the calibration, and the way back to the user's own form."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringloom.client.columns import Column, Floats, Sheet, is_frame, places_of
from ringloom.client.faults import is_missing
from ringloom.compile.analysis.margins import rounded, widen
from ringloom.compile.frontends.tables.features import Source
from ringloom.support.errors import InputError

Cells = Sequence[NDArray[Any]]
"""A table as one array for each column."""


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """`sheet` is the calibration, in the columns of the `example`, which has so many `rows`."""

    example: Any
    rows: int
    sheet: Sheet

    @classmethod
    def of(cls, example: Any, calibration: Any) -> Self:
        given = example if calibration is None else calibration
        is_one = isinstance(given, np.ndarray | Tensor | Sheet | Mapping) or any(
            hasattr(given, name) for name in ("iloc", "toarray")
        )
        first, *sheets = (
            Sheet.of(each.toarray() if hasattr(each, "toarray") else each)
            for each in [example, *([given] if is_one else given)]
        )
        if not any(len(sheet.rows) for sheet in sheets) or not len(first.rows) or not first.cells:
            raise InputError("example or calibration is empty; give at least one typical row")
        if first.names and len(set(first.names)) != len(first.names):
            raise InputError("each column of the example needs a name of its own; rename those that repeat")
        names = [Column(name, "float64") for name in first.names or [""] * len(first.cells)]
        parts = zip(*([sheet.cells[at] for at in places_of(names, sheet)] for sheet in sheets), strict=True)
        rows = [row for sheet in sheets for row in sheet.rows]
        return cls(
            example, len(first.rows), Sheet(first.names, list(map(np.concatenate, parts)), rows, "The calibration")
        )

    @property
    def names(self) -> Sequence[str]:
        return self.sheet.names or [""] * len(self.sheet.cells)

    @property
    def dtypes(self) -> Sequence[Any]:
        """The example's own, which may be those of pandas."""
        if is_frame(self.example):
            return list(self.example.dtypes)
        dtype = self.example.numpy(force=True).dtype if isinstance(self.example, Tensor) else None
        return [getattr(self.example, "dtype", np.dtype(float)) if dtype is None else dtype] * len(self.names)

    def sources(self) -> list[Source]:
        return [
            replace(
                _source(at, name, cells, dtype),
                listed=tuple(getattr(dtype, "categories", ())),
                blank=None if dtype == np.dtype(object) and any(cell is None for cell in cells) else math.nan,
            )
            for at, (name, cells, dtype) in enumerate(zip(self.names, self.sheet.cells, self.dtypes, strict=True))
        ]

    def places(self, columns: Sequence[Column]) -> list[int]:
        """Where the columns of an interface stand in the example."""
        return places_of(columns, Sheet(self.sheet.names, self.sheet.cells, (), "The example"))

    def ranges(self, given: object, values: Mapping[int, Floats]) -> Floats:
        """The low and high end, as [2, columns], of the columns that have `values`, by place.

        Those not `given` lie generously around their values.
        """
        ends, places = np.zeros((2, len(self.names))), list(values)
        ends[:, places] = np.transpose([_observed(x) for x in values.values()])
        by_name: Mapping[Any, Any] = given if isinstance(given, Mapping) else {} if given is None else {0: given}
        for key, pair in by_name.items():
            own = [at for at, name in enumerate(self.names) if key in (0, name)]
            try:
                low, high = (np.broadcast_to(np.asarray(end, np.float64), len(own)) for end in pair)
            except (TypeError, ValueError):
                low = high = np.array(np.nan)
            if not own or not (np.isfinite(low - high) & (low < high)).all():
                raise InputError(f"ranges must be (low, high) or {{column: (low, high)}}, and has {key!r}: {pair!r}")
            ends[:, own] = low, high
        return ends[:, places]

    def as_given(self, cells: Cells) -> Any:
        """A DataFrame or an array like the example. A column keeps its type unless that cannot hold the cells."""
        if not is_frame(self.example):
            array = np.stack([_typed(x, dtype) for x, dtype in zip(cells, self.dtypes, strict=True)], 1)
            return type(self.example)(array) if hasattr(self.example, "toarray") else array
        import pandas as pd

        def series(x: NDArray[Any], dtype: Any) -> Any:
            if isinstance(dtype, pd.CategoricalDtype):
                new = pd.Index(x).dropna().unique().difference(dtype.categories, sort=False)
                new = _typed(new.to_numpy(), np.dtype(int)) if dtype.categories.dtype.kind in "iu" else new
                dtype = pd.CategoricalDtype([*dtype.categories, *new], dtype.ordered) if len(new) else dtype
            elif isinstance(dtype, pd.StringDtype):
                dtype = dtype if all(isinstance(cell, str) or is_missing(cell) for cell in x) else object
            elif isinstance(dtype, np.dtype) or (dtype.kind in "biu" and _typed(x, np.dtype(float)).dtype.kind != "f"):
                x = _typed(x, dtype)
                dtype = x.dtype
            return pd.Series(x, dtype=dtype)

        return pd.DataFrame(dict(zip(self.example.columns, map(series, cells, self.dtypes), strict=True)))


def dense(x: Any) -> NDArray[Any]:
    """A frame, a sparse matrix or an array as an array."""
    return np.asarray(x.toarray() if hasattr(x, "toarray") else x)


def _typed(x: NDArray[Any], dtype: np.dtype) -> NDArray[Any]:
    if x.dtype == dtype or dtype.kind not in "biuf":
        return x if x.dtype == dtype else x.astype(object)
    try:
        with np.errstate(all="ignore"):
            numbers = x.astype(np.float64) if x.dtype.kind == "O" else x
            typed = (numbers if np.isnan(numbers).any() else x).astype(dtype)
    except (TypeError, ValueError, OverflowError):
        return x
    return typed if dtype.kind == "f" or (typed == numbers).all() else numbers


def _source(place: int, name: str, cells: NDArray[Any], dtype: Any) -> Source:
    if cells.dtype.kind in "biuf":
        present, kinds = cells[~np.isnan(cells)], {cells.dtype.kind}
    else:
        present = np.array([cell for cell in cells if not is_missing(cell)], object)
        kinds = {np.dtype(kind).kind for kind in set(map(type, present))} or {getattr(dtype, "kind", "O")}
    # The calibration may have fractions where the example has none, and the other way round.
    kinds |= {"f"} if dtype.kind == "f" else set()
    if kinds == {"b"}:
        return Source(place, name, "bool", 0.0)
    if not kinds <= set("iuf") or cells.dtype.kind in "mM":
        return Source(place, name, "category", 0.0)
    kind = "int64" if "f" not in kinds else "float32" if str(dtype).lower() == "float32" else "float64"
    x = present.astype(np.float64)
    spread = np.quantile(x, np.linspace(0, 1, 17), method="higher").tolist() if len(x) else []
    return Source(place, name, kind, middle(x), spread=spread)


def middle(x: Floats) -> float:
    """One of the numbers, from their middle; or 0 if there is none."""
    return float(np.quantile(x, 0.5, method="higher")) if len(x) else 0.0


def _observed(x: Floats) -> tuple[float, float]:
    """A column's range. It gets at least its whole width on each side, as many columns mostly rest at one value."""
    seen = torch.from_numpy(x if len(x) else np.zeros(1))
    low, high = widen(seen, seen)
    width = (seen.max() - seen.min()).item()
    ends = torch.tensor(
        [min(low, seen.min().item() - width), max(high, seen.max().item() + width)], dtype=torch.float64
    )
    least, most = rounded(*ends)
    return least.item(), most.item()
